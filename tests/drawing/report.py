"""Runs the demo, and renews the manual's picture of its report: `python -m tests.drawing.report`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from tests.support import REPOSITORY
from tests.support.browser import browser

HEIGHT = 1400

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        subprocess.run([sys.executable, "-m", "shardscope", "demo", "--output", folder / "demo"], check=True)
        with browser(folder / "profile") as tab:
            tab.open(folder / "demo/report.html")
            tab.picture(folder / "report.png", HEIGHT)
        with Image.open(folder / "report.png") as picture:
            small = picture.convert("RGB").quantize(128, Image.Quantize.FASTOCTREE)
    small.save(REPOSITORY / "docs/images/report.png", optimize=True)

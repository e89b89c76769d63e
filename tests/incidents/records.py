"""The incidents' run records, made once for a test session and shared by its processes."""

import fcntl
import json
import os
from pathlib import Path

from tests.incidents import monitoring, scenes
from tests.support import REPOSITORY, run_python


def staged(tmp_path_factory):
    """A folder with the record of each incident of `staging`, and of its control."""
    return watched_once(tmp_path_factory, scenes) / "incidents"


def watched_once(tmp_path_factory, script):
    """The folder that a script's jobs wrote to, with what Prometheus and Alertmanager saw in "monitoring"."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / script.__name__
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
            with monitoring.watching(folder / "monitoring", script.PAGES) as (ports, url):
                arguments = folder, json.dumps(ports), url
                run_python(Path(script.__file__), *arguments, env={"PYTHONPATH": path}, timeout=300)
    return folder

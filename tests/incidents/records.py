"""The incidents' run records, made once for a test session and shared by its processes."""

import fcntl
import os
from pathlib import Path

from tests.support import REPOSITORY, run_python


def staged(tmp_path_factory):
    """A folder with the record of each incident of `staging`, and of its control."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "incidents"
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
            run_python(Path(__file__).with_name("staging.py"), folder, env={"PYTHONPATH": path}, timeout=300)
    return folder

"""Runs scripts that need torch, each in a fork of one Python that has imported torch and nothing of ours."""

import contextlib
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path


@contextlib.contextmanager
def python_with_torch():
    """Yields `run(script, env)`, which runs it in its folder, expects success, and returns its output."""
    from tests.support.processes import service  # not at the top, which the other Python runs too

    def run(script, env=None):
        environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
        print(json.dumps([str(script), environment]), file=process.stdin, flush=True)
        status = int(process.stdout.readline())
        assert status == 0, script.with_suffix(".err").read_text()
        return script.with_suffix(".out").read_text()

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with service([sys.executable, "-P", __file__], text=True, **pipes) as process:
        yield run


def _become(script, environment):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(script.parent)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(script.with_suffix(suffix), os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    import gc

    import torch  # noqa: F401

    gc.freeze()  # so that a fork's exit does not copy every page
    for line in sys.stdin:
        path, variables = json.loads(line)
        if not (child := os.fork()):
            _become(Path(path), variables)
            break  # and exit as any program does
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)

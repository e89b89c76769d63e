import json
import subprocess
import sys
from pathlib import Path

from tests.support import service

DEMO = [Path(sys.executable).with_name("shardscope"), "demo"]


def demo(folder, *arguments, env=None):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with service([*DEMO, *arguments], env, cwd=folder, text=True, **pipes) as process:
        stdout, stderr = process.communicate(timeout=200)
    return process.returncode, stdout, stderr


def test_the_demo_trains_through_every_fault_loses_no_sample_and_writes_the_report(tmp_path):
    status, stdout, stderr = demo(tmp_path, "--epochs", 3, "--json", env={"AWS_PROFILE": "absent"})
    assert status == 0, stderr
    result = json.loads(stdout)
    assert (result["missing"], result["repeated"]) == (0, 0)
    assert result["last_loss"] < result["first_loss"]
    faults = result["faults"]
    assert faults.pop("requests with expired keys") == {"injected": 0, "seen": 0}
    for name, counts in faults.items():
        # On a starved machine the watchdog may rightly replace a connection that the store did not injure.
        exact = "connections" not in name
        assert counts["injected"] > 0, name
        assert counts["seen"] == counts["injected"] if exact else counts["seen"] > 0, name
    assert "epoch 3/3" in stderr and "Traceback" not in stderr
    page = (tmp_path / result["report"]).read_text()
    assert all(kind in page for kind in ("Retry: reset", "Reconnect: stalled", "Key refresh failed"))
    assert "The job finished" in page and "calls to shardscope" not in page


def test_the_demo_refuses_to_run_blind(tmp_path):
    status, _, stderr = demo(tmp_path, env={"SHARDSCOPE_TELEMETRY": 0})
    assert status == 2 and "Unset SHARDSCOPE_TELEMETRY" in stderr

import json
import os
import socket
import subprocess
import sys

import pytest

from shardscope.drill import servers
from tests.dashboards.programs import alertmanager_program, path_with_servers
from tests.support import free_port, run_python, service, tool, wait_until
from tests.support.collector import Collector

MAIN = "from shardscope.cli import main; main()"


def drill(*arguments, **env):
    return run_python(MAIN, "drill", *arguments, env={"PATH": path_with_servers(), **env}, check=False)


@pytest.fixture(scope="module")
def alertmanager():
    with servers.alertmanager(alertmanager_program(), f"http://127.0.0.1:{free_port()}") as url:
        yield url


def test_the_webhook_is_called_while_the_job_reads_on_old_keys_and_again_on_recovery(tmp_path):
    with Collector() as real_pager:
        result = drill(
            "--json", "--timeout=60", TMPDIR=tmp_path, OTEL_METRIC_EXPORT_INTERVAL=200, **real_pager.env
        )
    assert result.returncode == 0, result.stderr
    outcome = json.loads(result.stdout)
    assert outcome["summary"].startswith(
        f"Run {outcome['run']}, rank 0 on {socket.gethostname()}: refreshing"
    )
    assert outcome["reads_on_old_keys"] > 1
    assert "reached the webhook" in result.stderr and "resolved" in result.stderr
    assert not real_pager.raw
    assert not list(tmp_path.glob("shardscope-drill-*"))


def test_users_can_drill_their_own_servers(alertmanager):
    port = free_port()
    with servers.prometheus(tool("prometheus"), [f"http://127.0.0.1:{port}"], alertmanager):
        result = drill("--alertmanager", alertmanager, "--timeout=60", SHARDSCOPE_PROMETHEUS_PORT=port)
    assert result.returncode == 0, result.stderr
    assert "reached Alertmanager" in result.stdout and "The drill passed" in result.stdout


def test_the_drill_fails_when_nothing_scrapes_the_job(alertmanager):
    command = ["--alertmanager", alertmanager, "--timeout=3"]
    result = drill(*command, SHARDSCOPE_PROMETHEUS_PORT=free_port())
    assert result.returncode == 1
    assert "The drill failed: after 3 s" in result.stderr and "passed" not in result.stdout


def test_a_terminated_drill_leaves_no_server_behind(tmp_path):
    env = {"PATH": path_with_servers(), "TMPDIR": tmp_path}
    with service([sys.executable, "-c", MAIN, "drill"], env, stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: list(tmp_path.glob("shardscope-store-*/bucket/drill.bin")), timeout=60)
        process.terminate()
        process.wait(30)
        with pytest.raises(ProcessLookupError):
            os.killpg(process.pid, 0)
    assert not list(tmp_path.glob("shardscope-drill-*"))


@pytest.mark.parametrize(
    ("arguments", "env", "advice"),
    [
        ([], {"PATH": ""}, "prometheus is not on PATH"),
        ([], {"SHARDSCOPE_TELEMETRY": "0"}, "Unset SHARDSCOPE_TELEMETRY"),
        (["--timeout=0"], {}, "--timeout must be"),
        (["--alertmanager=localhost"], {}, "must be a URL"),
    ],
)
def test_a_drill_that_cannot_start_says_why(arguments, env, advice):
    result = drill(*arguments, **env)
    assert result.returncode == 2 and advice in result.stderr


def test_own_servers_need_a_way_for_metrics_to_reach_them(alertmanager):
    result = drill("--alertmanager", alertmanager)
    assert result.returncode == 2 and "Set SHARDSCOPE_PROMETHEUS_PORT" in result.stderr

import contextlib
import socket
import subprocess
import sys
import urllib.request

from shardscope_telemetry import catalogue as c
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.scrape import ledgers_in
from tests.dashboards.programs import compose_services
from tests.support import REPOSITORY, free_port, service, wait_until
from tests.support.collector import Collector


def two_free_ports():
    """The first of them."""
    while True:
        port = free_port()
        with contextlib.suppress(OSError, OverflowError), socket.create_server(("127.0.0.1", port + 1)):
            return port


def totals(port):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        return next(iter(ledgers_in(reply.read().decode()).values()))
    return Ledger()


def test_the_compose_demo_job_trains_from_its_own_stores_on_expiring_keys(tmp_path):
    demo, port, log = compose_services()["demo"], two_free_ports(), tmp_path / "log"
    assert demo["command"][0] == "torchrun"
    arguments = [f"--master-port={free_port()}" if "master-port" in a else a for a in demo["command"][1:]]
    with Collector() as collector, log.open("w") as output:
        on_loopback = {
            **collector.env,
            "SHARDSCOPE_PROMETHEUS_HOST": "127.0.0.1",
            "SHARDSCOPE_PROMETHEUS_PORT": port,
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "TMPDIR": tmp_path,
        }
        command = [sys.executable, "-m", "torch.distributed.run", *arguments]
        env = demo["environment"] | on_loopback
        with service(command, env, cwd=REPOSITORY, stdout=output, stderr=subprocess.STDOUT) as job:
            wait_until(
                lambda: job.poll() is not None or "Epoch 0." in log.read_text(), timeout=150, interval=0.2
            )
            assert job.poll() is None, log.read_text()
            ranks = [totals(port), totals(port + 1)]
    for rank in ranks:
        assert rank.total(c.BATCHES, dataset="steady") >= 32 and rank.total(c.BATCHES, dataset="flaky") >= 31
        assert rank.total(c.CREDENTIAL_EXPIRY) and rank.total(c.CACHE_BYTES)
        assert not rank.total(c.STREAMS, outcome="failed")
    assert ranks[0].total(c.OBJECT_TREES, outcome="ok")
    assert {span.attributes["run"] for span in collector.named("shardscope.stream")} == {"demo"}

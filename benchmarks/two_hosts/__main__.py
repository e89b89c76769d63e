"""An elastic job on two nodes, with MinIO on a third and Prometheus on a fourth. Run `scripts/two-hosts`.

node-b is cut off from the store for a minute, and then until an alert fires. It comes back, trains on, and is
killed. node-a finishes the epoch alone.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import boto3
import torch

from benchmarks.harness.model import WORK
from benchmarks.harness.runner import isolate_environment
from benchmarks.two_hosts import corpus, network
from shardscope.drill import servers

NODES = ("node-a", "node-b")
METRICS_PORT = 9464
CUT_SECONDS = 60
ALERT_PATIENCE = 200  # with the cut, under the 330 s after which a read gives up
STEPS = 100  # before the cut, and again before the kill


def wait_for(what, condition, seconds):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise SystemExit(f"FAILED {what} did not happen in {seconds} s.")
        time.sleep(0.5)
    return found


def start_store(folder):
    endpoint, key, secret = "http://store:9000", "two-hosts", "two-hosts-secret"
    settings = {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret, "HOME": str(folder)}
    settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    command = [servers.find_program("minio"), "server", "--quiet", folder / "data"]
    store = network.Host("store", command, settings, folder / "store.log")

    def is_ready():
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{endpoint}/minio/health/cluster"):
            return True

    wait_for("The store's start", is_ready, 90)
    os.environ.update(AWS_ENDPOINT_URL=endpoint, AWS_ACCESS_KEY_ID=key, AWS_SECRET_ACCESS_KEY=secret)
    os.environ.update(AWS_DEFAULT_REGION="us-east-1", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    boto3.client("s3").create_bucket(Bucket="bucket")
    corpus.write()
    return store


def start_node(name, folder):
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--max-restarts=3"),
        *("--rdzv-backend=c10d", "--rdzv-id=two-hosts", f"--rdzv-endpoint={NODES[0]}:29400"),
        f"--local-addr={name}",
        *("-m", "benchmarks.two_hosts.job", folder),
    ]
    settings = {
        "GLOO_SOCKET_IFNAME": network.INTERFACE,
        "SHARDSCOPE_TELEMETRY": "1",
        "SHARDSCOPE_PROMETHEUS_HOST": "0.0.0.0",
        "SHARDSCOPE_PROMETHEUS_PORT": str(METRICS_PORT),
        "SHARDSCOPE_RECORD": str(folder / "record"),
    }
    return network.Host(name, command, settings, folder / f"{name}.log")


def values(prometheus, promql):
    return [float(each["value"][1]) for each in servers.query(prometheus, promql)]


def wait_for_steps(prometheus):
    batches = 'sum by (rank) (shardscope_batches_total{instance=~"node-b:.*"})'
    start = sum(values(prometheus, batches))
    wait_for("Training on node-b", lambda: sum(values(prometheus, batches)) > start + STEPS, 180)


def alerts(prometheus, period="2s"):
    """The name and host of each alert that has fired in that time."""
    found = servers.query(prometheus, f'last_over_time(ALERTS{{alertstate="firing"}}[{period}])')
    return sorted({(each["metric"]["alertname"], each["metric"].get("host", "")) for each in found})


def cut_off(store, node, prometheus, folder):
    """Yields (holds, what was seen)."""
    store.ignore(node, True)
    waiting = "max(shardscope_trainer_current_wait_seconds)"
    wait_for("A minute's wait", lambda: sum(values(prometheus, waiting)) > CUT_SECONDS, CUT_SECONDS + 60)
    healthy, cut = (json.loads((folder / f"verdict-{name}.json").read_text()) for name in NODES)
    yield healthy["cause"] == "other_rank" and "node-b" in healthy["text"], f"node-a says: {healthy['text']}"
    yield cut["cause"] == "outage", f"node-b says: {cut['text']}"

    wait_for("An alert", lambda: alerts(prometheus), ALERT_PATIENCE)
    waited, restored = sum(values(prometheus, waiting)), time.monotonic()
    store.ignore(node, False)
    wait_for("The next batch", lambda: sum(values(prometheus, waiting)) < CUT_SECONDS, 90)
    print(f"An alert fired after {waited:.0f} s of waiting.", end=" ")
    print(f"A batch came {time.monotonic() - restored:.0f} s after the store was back.", flush=True)


def report(folder, *options):
    command = [sys.executable, "-m", "shardscope", "report", folder / "record", *options]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def findings(folder, prometheus):
    """Yields (holds, what was seen)."""
    store = start_store(folder)
    survivor, victim = (start_node(name, folder) for name in NODES)
    wait_for_steps(prometheus)
    yield from cut_off(store, victim, prometheus, folder)
    wait_for_steps(prometheus)

    victim.kill()
    wait_for("The end of the job", lambda: survivor.process.poll() is not None, 400)
    saved = torch.load(folder / "checkpoint.pt")
    status, ranks = survivor.process.returncode, saved["ranks"]
    yield (status, ranks) == (0, 1), f"the job ended with status {status}, on {ranks} rank"
    seen, expected = saved["seen"].numpy(), corpus.expected_counts()
    lost, extra = (seen < expected).sum(), (seen > expected).sum()
    yield not (lost or extra), f"of {expected.sum():,} tokens, {lost:,} were lost and {extra:,} repeated"

    fired = alerts(prometheus, "1h")
    for name, host in fired:
        yield host == victim.name, f"{name} named the host {host!r}"
    told = report(folder, "--run=two-hosts~1")
    opening = " ".join(told.split("\n")[:2])
    yield "Rank: 1 on node-b" in opening, f"the first launch's report says: {opening}"


def main():
    isolate_environment()
    WORK.mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="two-hosts-", dir=WORK))
    network.make_bridge(folder)
    print(f"The hosts' logs and the run record go to {folder}.", flush=True)
    targets, failed = [f"http://{name}:{METRICS_PORT}" for name in NODES], False
    try:
        with servers.prometheus(servers.find_program("prometheus"), targets) as prometheus:
            for holds, seen in findings(folder, prometheus):
                print("ok    " if holds else "FAILED", seen, flush=True)
                failed |= not holds
    finally:
        shutil.rmtree(folder / "data", ignore_errors=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

"""Two ranks read through the storm for a long time, and nothing may be lost, miscounted or leaked.

Keys last 10 seconds, their issuer has outages, the collector comes and goes, and the cache is smaller than
the data. Rank 0 keeps its workers and rank 1 starts new ones each epoch.

    .venv/bin/python -m benchmarks.soak [SECONDS]
"""

import argparse
import contextlib
import gc
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from dataclasses import replace
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

import shardscope
from benchmarks.harness import data, listeners
from benchmarks.harness.model import BATCH_SIZE, REPOSITORY, WORK, WORKERS, Corpus
from benchmarks.harness.runner import isolate_environment
from shardscope.testing import STORM, FaultStore
from shardscope.testing.store import Issuer

RANKS = 2
CORPUS = Corpus("soak", 110_000, shards=4, samples_per_shard=512)  # divides evenly, so no sample repeats
CACHE_BYTES = "80MB"
FAULTS = replace(STORM, key_lifetime=10)
FEWEST_EPOCHS = 10  # to tell whether anything grows
# How far the last fifth of the epochs may be above the second: a share, plus an amount.
GROWTH = {"memory_mb": (0.1, 0), "threads": (0, 2), "descriptors": (0, 2), "seconds": (0.25, 0)}


def train(folder, seconds, issuer_url):
    """One rank. It writes a line for each epoch, and its totals at the end."""
    import torch

    from benchmarks.harness import work

    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    metrics_url = shardscope.observe(0, record=folder / "record")
    dataset = shardscope.StreamingDataset(
        f"s3://bucket/{data.prefix(CORPUS, 'indexed')}",
        shuffle=True,
        transform=lambda sample: work.measure(sample["bin"]),
        credentials=Issuer(issuer_url),
        cache_dir=folder / "cache",
        cache_bytes=CACHE_BYTES,
    )
    loader = shardscope.DataLoader(
        dataset, BATCH_SIZE, num_workers=WORKERS, persistent_workers=rank == 0, multiprocessing_context="fork"
    )
    deadline, out_of_time = time.monotonic() + seconds, torch.zeros(1)
    with (folder / f"epochs-{rank}.jsonl").open("w", buffering=1) as epochs:
        while not out_of_time:
            started = time.monotonic()
            ids = [number for batch in loader for number in batch[0].tolist()]
            print(json.dumps({"ids": ids, "seconds": time.monotonic() - started, **_held()}), file=epochs)
            out_of_time += time.monotonic() > deadline
            torch.distributed.all_reduce(out_of_time)
    del loader, dataset  # ends the workers and the refreshing of keys, so that the totals are final
    gc.collect()
    totals = shardscope.stats().as_dict() | _retries_by_reason(metrics_url)
    (folder / f"totals-{rank}.json").write_text(json.dumps(totals))
    torch.distributed.destroy_process_group()


def _held():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {
        "memory_mb": sum(process.memory_info().rss for process in family) / 1e6,
        "threads": sum(process.num_threads() for process in family),
        "descriptors": sum(process.num_fds() for process in family),
    }


def _retries_by_reason(metrics_url):
    with urllib.request.urlopen(metrics_url) as reply:
        families = list(text_string_to_metric_families(reply.read().decode()))
    retries = Counter()
    for sample in (sample for family in families for sample in family.samples):
        if sample.name == "shardscope_retries_total":
            retries[sample.labels["reason"]] += int(sample.value)
    return retries


def disturb(store, collector_port, done):
    """Each round has a collector for its first part, then an issuer outage that may outlast the keys."""
    chance = random.Random(0)
    while not done.is_set():
        with listeners.collector(port=collector_port):
            done.wait(chance.uniform(5, 20))
        store.set_faults(replace(FAULTS, issuer="down"))
        done.wait(chance.uniform(1, 4))
        store.set_faults(FAULTS)
        done.wait(chance.uniform(5, 20))


def launch(folder, seconds, store, collector_port):
    env = {
        **os.environ,
        **store.env(),
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector_port}",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    del env["SHARDSCOPE_TELEMETRY"]
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"),
        *("--master-addr=127.0.0.1", f"--master-port={listeners.unused_port()}"),
        *("-m", "benchmarks.soak", str(seconds), "--as-rank", folder, store.issuer_url),
    ]
    with (
        (folder / "ranks.log").open("w") as log,
        subprocess.Popen(command, cwd=REPOSITORY, env=env, stdout=log, stderr=log) as job,
    ):
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(seconds + 300)
        finally:
            job.terminate()  # torchrun passes it on to the ranks
    return job.returncode


def findings(epochs_by_rank, totals, counts):
    """Yields (holds, what was seen)."""
    epochs = list(zip(*epochs_by_rank, strict=True))
    every_id = list(range(CORPUS.samples))
    exact = sum(sorted(number for part in epoch for number in part["ids"]) == every_id for epoch in epochs)
    yield exact == len(epochs), f"{exact} of {len(epochs)} epochs had every sample once"

    for name, ours, theirs in [
        ("samples", totals["samples"], len(epochs) * CORPUS.samples),
        ("requests", totals["attempts"], counts.requests),
        ("503s", totals["throttled"], counts.throttles),
        (
            "resets and short bodies",
            totals["reset"] + totals["truncated"],
            counts.resets + counts.truncations,
        ),
        ("keys issued", totals["credential_refreshes"], counts.keys_issued),
        ("issuer failures", totals["credential_refresh_failures"], counts.issuer_failures),
    ]:
        yield ours == theirs, f"{name}: counted {ours:,}, and there were {theirs:,}"
    # These two cannot be equal: a slowdown may end unnoticed, and a dropped connection has bytes on the way.
    reconnects, read = totals["watchdog_reconnects"], totals["bytes_read"]
    seen = f"{reconnects:,} reconnects for {counts.stalls:,} stalls and {counts.slowdowns:,} slowdowns"
    yield counts.stalls <= reconnects <= counts.stalls + counts.slowdowns, seen
    yield (
        0.99 * counts.bytes_sent <= read <= counts.bytes_sent,
        f"read {read:,} of {counts.bytes_sent:,} bytes",
    )
    yield totals["cache_hits"] > 0, f"{totals['cache_hits']:,} cache hits, {totals['cache_misses']:,} misses"

    if len(epochs) < FEWEST_EPOCHS:
        yield False, f"growth cannot be judged on fewer than {FEWEST_EPOCHS} epochs: run for longer"
        return
    fifth = len(epochs) // 5
    for rank, own in enumerate(epochs_by_rank):
        for name, (share, amount) in GROWTH.items():
            early = statistics.median(epoch[name] for epoch in own[fifth : 2 * fifth])
            late = statistics.median(epoch[name] for epoch in own[-fifth:])
            yield (
                late <= early * (1 + share) + amount,
                f"rank {rank} {name}: {early:.4g} early, {late:.4g} late",
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seconds", type=float, nargs="?", default=1200, help="how long to train (1200)")
    parser.add_argument("--as-rank", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        return train(Path(arguments.as_rank[0]), arguments.seconds, arguments.as_rank[1])

    isolate_environment()
    root = WORK / "soak/store"
    data.prepare(root, CORPUS, "indexed")
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=root.parent))
    print(f"Soaking for {arguments.seconds:g} s. The ranks' log and run record go to {folder}.", flush=True)
    with FaultStore(FAULTS, root=root) as store:
        collector_port, done = listeners.unused_port(), threading.Event()
        disturber = threading.Thread(target=disturb, args=(store, collector_port, done))
        disturber.start()
        try:
            status = launch(folder, arguments.seconds, store, collector_port)
        finally:
            done.set()
            disturber.join()
        counts = store.counts()
    if status:
        return f"The job failed or hung. See {folder / 'ranks.log'}."

    epochs, totals = [], Counter()
    for rank in range(RANKS):
        epochs.append(list(map(json.loads, (folder / f"epochs-{rank}.jsonl").read_text().splitlines())))
        totals.update(json.loads((folder / f"totals-{rank}.json").read_text()))
    found = list(findings(epochs, totals, counts))
    for holds, seen in found:
        print("ok    " if holds else "FAILED", seen)
    return int(not all(holds for holds, _ in found))


if __name__ == "__main__":
    sys.exit(main())

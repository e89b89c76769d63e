"""Two ranks train through the storm for a long time, and nothing may be changed, miscounted or leaked.

They read an endless mix of an S3 and a Google bucket, through a filter, a random crop and packing. Keys last
10 seconds, their issuer has outages, the collector comes and goes, and the cache is smaller than the data.
Rank 0's workers are killed at random. Rank 1's are spared, so that its counts can be exact and a slow leak
has time to show. Afterwards one process without workers reads the same from a healthy store.

Connections to the store come and go with its faults, so their number says nothing. Instead the ranks rest at
the end and then read on, and every connection that lay idle meanwhile must be closed. All other descriptors
are counted, and may not grow.

    .venv/bin/python -m benchmarks.soak [SECONDS]
"""

import argparse
import contextlib
import gc
import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.parse
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import xxhash
from prometheus_client.parser import text_string_to_metric_families

import shardscope
from benchmarks.harness import data, listeners
from benchmarks.harness.model import REPOSITORY, WORK, WORKERS, Corpus
from benchmarks.harness.runner import isolate_environment
from shardscope.testing import STORM, FaultStore
from shardscope.testing.store import Issuer

RANKS = 2
CORPUS = Corpus("soak", 20_000, shards=8, samples_per_shard=512)
FAULTS = replace(STORM, key_lifetime=10, per_bytes=8 * 2**20)
STEP_SECONDS = 0.1
REST_SECONDS = 16  # longer than a stall, an outage of the issuer, or the life of an idle connection
STEPS_AFTER_REST = 1000  # at most, without pauses: enough for every worker to make a request
LOOK_STEPS = 20  # between two looks at what a rank holds
FEWEST_LOOKS = 25  # to tell whether anything grows
UNSENT_SECONDS = 1.0  # a worker reports twice a second, so its death loses less than this of its counts
# How far the last fifth of the run may be above the second: a share, plus an amount.
GROWTH = {"memory_mb": (0.1, 0), "threads": (0, 4), "other_descriptors": (0, 4)}


class Held(NamedTuple):
    amounts: Counter
    connections: set


def is_wanted(sample):
    return int(sample["cls"]) % 10 != 0


def crop(sample):
    start = random.randrange(10_000)
    return sample["bin"][start : start + random.randrange(100, 2000)]


def tokenize(crops):
    return [np.frombuffer(each, np.uint8) for each in crops]


def make_loader(workers, **s3_options):
    small = {"shuffle": True, "shuffle_bytes": "8MB", "read_ahead": shardscope.ReadAhead(range_bytes=2**20)}
    web = shardscope.StreamingDataset(
        f"s3://bucket/{data.prefix(CORPUS, 'indexed')}", name="web", **small, **s3_options
    )
    code = shardscope.StreamingDataset(f"gs://bucket/{data.prefix(CORPUS, 'tar')}", name="code", **small)
    blend = shardscope.mix(
        {web.filter(is_wanted): 7, code: 3}, until="forever", partitions=4, block_bytes="8MB"
    )
    tokens = blend.map(crop).map_batches(tokenize, size=32).pack(2048, eos=256)
    return shardscope.DataLoader(
        tokens, batch_size=8, num_workers=workers, multiprocessing_context="fork" if workers else None
    )


def digest(batch):
    return xxhash.xxh3_64_hexdigest(b"".join(batch[name].numpy().tobytes() for name in sorted(batch)))


def train(folder, seconds):
    """One rank. It writes its pid at the start, and all that it saw at the end."""
    import torch

    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    store = json.loads((folder / f"store-{rank}.json").read_text())
    os.environ.update(store["env"])
    (folder / f"pid-{rank}").write_text(str(os.getpid()))
    metrics_url = shardscope.observe(0, record=folder / "record")
    loader = make_loader(
        WORKERS, credentials=Issuer(store["issuer"]), cache_dir=folder / "cache", cache_bytes="30MB"
    )

    digests, looks, deadline = [], [], time.monotonic() + seconds
    batches, ports = iter(loader), {urllib.parse.urlsplit(each).port for each in store["endpoints"].values()}
    for batch in batches:
        digests.append(digest(batch))
        if len(digests) % LOOK_STEPS == 0:
            looks.append(_held(ports).amounts)
        time.sleep(STEP_SECONDS)
        out_of_time = torch.tensor(int(time.monotonic() > deadline))
        torch.distributed.all_reduce(out_of_time)
        if out_of_time:
            break
    (folder / "ending").touch()
    while not (folder / "at-rest").exists():
        time.sleep(0.1)
    totals = shardscope.stats().as_dict() | _retries_by_reason(metrics_url)
    idle = unclosed = _held(ports).connections
    for _ in itertools.islice(batches, STEPS_AFTER_REST):
        if not (unclosed := unclosed & _held(ports).connections):
            break
    del batches, loader  # ends the refreshing of keys
    gc.collect()
    totals |= {name: value for name, value in shardscope.stats().as_dict().items() if "credential" in name}
    seen = {
        "digests": digests,
        "looks": looks,
        "totals": totals,
        "idle": len(idle),
        "unclosed": len(unclosed),
    }
    (folder / f"seen-{rank}.json").write_text(json.dumps(seen))
    torch.distributed.destroy_process_group()


def _held(store_ports):
    """By this rank and its workers: the amounts that may not grow, and each connection to the store."""
    amounts, connections = Counter(), set()
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):  # it was just killed
            own = [
                each for each in process.net_connections() if each.raddr and each.raddr.port in store_ports
            ]
            connections.update((process.pid, each.fd, each.laddr) for each in own)
            amounts.update(
                memory_mb=process.memory_info().rss / 1e6,
                threads=process.num_threads(),
                other_descriptors=process.num_fds() - len(own),
            )
    return Held(amounts, connections)


def _retries_by_reason(metrics_url):
    with urllib.request.urlopen(metrics_url) as reply:
        families = list(text_string_to_metric_families(reply.read().decode()))
    retries = Counter()
    for sample in (sample for family in families for sample in family.samples):
        if sample.name == "shardscope_retries_total":
            retries[sample.labels["reason"]] += int(sample.value)
    return retries


def disturb(stores, collector_port, done):
    """Each round has a collector for its first part, then an issuer outage that may outlast the keys."""
    chance = random.Random(0)
    while not done.is_set():
        with listeners.collector(port=collector_port):
            done.wait(chance.uniform(5, 20))
        for store in stores:
            store.set_faults(replace(FAULTS, issuer="down"))
        done.wait(chance.uniform(1, 4))
        for store in stores:
            store.set_faults(FAULTS)
        done.wait(chance.uniform(5, 20))


@dataclass
class Kills:
    count: int = 0
    recent: Counter = field(default_factory=Counter)  # what the store saw just before them, from any worker


def kill_workers(folder, store, kills, done):
    chance = random.Random(1)
    while not done.wait(chance.uniform(3, 25)):
        if not (folder / "pid-0").exists():
            continue
        before = store.counts()
        time.sleep(UNSENT_SECONDS)
        if (folder / "ending").exists():
            return
        with contextlib.suppress(psutil.Error, IndexError):  # there may be none yet
            workers = psutil.Process(int((folder / "pid-0").read_text())).children()
            chance.choice([each for each in workers if each.status() != psutil.STATUS_ZOMBIE]).kill()
            kills.count += 1
            time.sleep(0.1)  # for the store to see the last requests
            kills.recent.update(vars(store.counts() - before))


def counts_at_rest(folder, stores, done):
    """Once read-ahead is full. Leaving the loop then cancels reads, which the store may or may not see."""
    while not (folder / "ending").exists() and not done.wait(0.5):
        pass
    before, now = None, [store.counts() for store in stores]
    while before != [(each.requests, each.bytes_sent) for each in now] and not done.wait(REST_SECONDS):
        before, now = [(each.requests, each.bytes_sent) for each in now], [store.counts() for store in stores]
    (folder / "at-rest").touch()
    return now


def launch(folder, seconds, stores, collector_port):
    for rank, store in enumerate(stores):
        reaching = {
            "env": store.env("s3") | store.env("gs"),
            "endpoints": store.endpoints,
            "issuer": store.issuer_url,
        }
        (folder / f"store-{rank}.json").write_text(json.dumps(reaching))
    env = {
        **os.environ,
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector_port}",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    del env["SHARDSCOPE_TELEMETRY"]
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"),
        *("--master-addr=127.0.0.1", f"--master-port={listeners.unused_port()}"),
        *("-m", "benchmarks.soak", str(seconds), "--as-rank", folder),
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


def calm_digests(root, batches):
    with FaultStore(root=root) as store:
        os.environ.update(store.env("s3") | store.env("gs"))
        return [digest(batch) for batch in itertools.islice(make_loader(workers=0), batches)]


def count_findings(totals, counts, kills):
    """Yields (holds, what was seen). Only what the store saw just before a kill may be missing."""
    yield (
        totals["worker_restarts"] == kills.count,
        f"{totals['worker_restarts']} restarts, {kills.count} kills",
    )
    for name, ours, theirs in [
        ("requests", totals["attempts"], ["requests"]),
        ("throttles", totals["throttled"], ["throttles"]),
        ("resets and short bodies", totals["reset"] + totals["truncated"], ["resets", "truncations"]),
        ("keys issued", totals["credential_refreshes"], ["keys_issued"]),
        ("issuer failures", totals["credential_refresh_failures"], ["issuer_failures"]),
    ]:
        real, excused = (sum(source[each] for each in theirs) for source in (counts, kills.recent))
        excuse = f", {excused:,} of them just before a kill" * bool(kills.count)
        yield real - excused <= ours <= real, f"{name}: counted {ours:,}, and there were {real:,}{excuse}"
    if kills.count:
        return
    # These two cannot be equal: a slowdown may end unnoticed, and a dropped connection has bytes on the way.
    reconnects, stalls, slowdowns = totals["watchdog_reconnects"], counts["stalls"], counts["slowdowns"]
    seen = f"{reconnects:,} reconnects for {stalls:,} stalls and {slowdowns:,} slowdowns"
    yield stalls <= reconnects <= stalls + slowdowns, seen
    read, sent = totals["bytes_read"], counts["bytes_sent"]
    yield 0.99 * sent <= read <= sent, f"read {read:,} of {sent:,} bytes"
    yield totals["cache_hits"] > 0, f"{totals['cache_hits']:,} cache hits, {totals['cache_misses']:,} misses"


def growth_findings(looks):
    if len(looks) < FEWEST_LOOKS:
        yield (
            False,
            f"growth cannot be judged on fewer than {FEWEST_LOOKS * LOOK_STEPS} steps: run for longer",
        )
        return
    fifth = len(looks) // 5
    for name, (share, amount) in GROWTH.items():
        early = statistics.median(look[name] for look in looks[fifth : 2 * fifth])
        late = statistics.median(look[name] for look in looks[-fifth:])
        yield late <= early * (1 + share) + amount, f"{name}: {early:.4g} early, {late:.4g} late"


def findings(seen, calm, counts, kills):
    """Of one rank."""
    same = sum(ours == theirs for ours, theirs in zip(seen["digests"], calm, strict=True))
    yield same == len(calm) == len(set(calm)), f"{same:,} of {len(calm):,} batches equal the calm run's"
    yield seen["totals"]["batches"] == len(calm), f"batches: counted {seen['totals']['batches']:,}"
    yield from count_findings(Counter(seen["totals"]), vars(counts), kills)
    yield from growth_findings(seen["looks"])
    yield (
        not seen["unclosed"],
        f"connections: {seen['unclosed']} of {seen['idle']} idle ones were never closed",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seconds", type=float, nargs="?", default=1200, help="how long to train (1200)")
    parser.add_argument("--as-rank", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        return train(arguments.as_rank, arguments.seconds)

    isolate_environment()
    root = WORK / "soak/store"
    data.prepare(root, CORPUS, "indexed")
    folder = Path(tempfile.mkdtemp(prefix="run-", dir=root.parent))
    print(f"Soaking for {arguments.seconds:g} s. The ranks' log and run record go to {folder}.", flush=True)
    with contextlib.ExitStack() as stack:
        # A store for each rank, so that their counts stay apart. Google's login is a file in its root.
        roots = [folder / f"store-{rank}" for rank in range(RANKS)]
        for each in roots:
            shutil.copytree(root, each, copy_function=os.link)
        stores = [stack.enter_context(FaultStore(FAULTS, seed=n, root=each)) for n, each in enumerate(roots)]
        collector_port, done, kills = listeners.unused_port(), threading.Event(), [Kills(), Kills()]
        with ThreadPoolExecutor() as threads:
            troubles = [
                threads.submit(disturb, stores, collector_port, done),
                threads.submit(kill_workers, folder, stores[0], kills[0], done),
            ]
            at_rest = threads.submit(counts_at_rest, folder, stores, done)
            try:
                status = launch(folder, arguments.seconds, stores, collector_port)
            finally:
                done.set()
        for each in troubles:
            each.result()
        counts = [  # keys are refreshed until the ranks end
            replace(reads, keys_issued=last.keys_issued, issuer_failures=last.issuer_failures)
            for reads, last in zip(at_rest.result(), (store.counts() for store in stores), strict=True)
        ]
    if status:
        return f"The job failed or hung. See {folder / 'ranks.log'}."

    seen = [json.loads((folder / f"seen-{rank}.json").read_text()) for rank in range(RANKS)]
    calm = calm_digests(roots[0], RANKS * len(seen[0]["digests"]))
    failed = False
    for rank in range(RANKS):
        for holds, what in findings(seen[rank], calm[rank::RANKS], counts[rank], kills[rank]):
            print("ok    " if holds else "FAILED", f"rank {rank}: {what}")
            failed |= not holds
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

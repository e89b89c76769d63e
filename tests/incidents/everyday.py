"""Jobs that use every feature. They take much CPU, so they are staged apart from the incidents.

python -m tests.incidents.everyday FOLDER PORTS_AS_JSON PROMETHEUS_URL
"""

import itertools
import json
import os
import runpy
import signal
import sys
import tempfile
import time
import urllib.request
from dataclasses import asdict

import numpy as np
import yaml

import shardscope
from shardscope import DataLoader, StreamingDataset
from shardscope.testing import Faults, FaultStore
from tests.incidents.pushed import Relay
from tests.incidents.scenes import play, seen
from tests.incidents.staging import FORK, PORTS, together
from tests.support import REPOSITORY, free_port
from tests.support.shards import write_shards

PAGES = {"everyday": 2, "demo": 2}
SAMPLES = 8 * 16
KEY_LIFETIME = 3600


def is_good(sample):
    return int(sample["cls"]) % 4 == 0


def tokenize(sample):
    return [1] * 90


def everyday_rank(job, number, store, relay, counted):
    """Rank 0 is scraped and pushes; rank 1 only pushes."""
    os.environ.update(relay.env, OTEL_METRIC_EXPORT_INTERVAL="1000", OTEL_BSP_SCHEDULE_DELAY="500")
    os.environ.update(RANK=str(number), WORLD_SIZE="2")
    page = shardscope.observe(None if number else PORTS["everyday"][0], run="job")
    url, access = "s3://bucket/train/", {"credentials": store.issuer}

    def read_a_shard():
        with shardscope.open(f"{url}000.tar", **access) as file:
            file.read()

    dataset = StreamingDataset(url, name="train", cache_dir=job.folder / f"cache-{number}", **access)
    planner = shardscope.leases.LeasePlanner(max_microshards=1)
    lease = planner.lease(dataset.view, run="job", window=0, peer=str(number), budget=1e9, now=time.time())
    leased = StreamingDataset(url, name="leased", lease=lease, **access)
    web, code = (StreamingDataset(job.folder / "text", name=name) for name in ("web", "code"))
    mixed = shardscope.mix(
        {web.filter(is_good): 3, code: 1}, until="forever", name="text", block_bytes="8KiB"
    )
    text = iter(DataLoader(mixed.map(tokenize).pack(100, split=False), 4))
    next(text)
    seen(job, 'count(count_over_time(shardscope_samples_total{RUN, dataset="leased"}[1m]) > 1) == 3')

    counted.wait()
    counted.wait()
    read_a_shard()  # a histogram has no series before its first value, and no rate before its second
    loader = DataLoader(dataset, batch_size=4, num_workers=1, multiprocessing_context="fork")
    for _ in itertools.chain(loader, loader, DataLoader(leased, batch_size=4)):
        next(text)
        time.sleep(0.1)
    read_a_shard()
    trees = f"s3://bucket/trees/{number}/"
    shardscope.objects.pull(shardscope.objects.push({"w": np.arange(1000)}, trees, **access), trees, **access)
    job.tell(**shardscope.stats().as_dict())
    if page:
        urllib.request.urlretrieve(page, job.folder / "page")
    time.sleep(10)  # `increase()` extrapolates, by less the longer a series is
    counted.wait()


def everyday(job):
    """A job that uses every feature, and rides out a few faults. It notes what the store did meanwhile."""
    write_shards(job.folder / "text", [8] * 4)
    with FaultStore() as store, Relay() as relay, relay.page(PORTS["everyday"][1]):
        os.environ.update(store.env())
        write_shards(store, [16] * 8, 1 << 16)
        together(lambda _: shardscope.index("s3://bucket/train/"), 1)  # or this process would be the rank
        store.set_faults(Faults(latency=0.2, key_lifetime=KEY_LIFETIME))
        counted = FORK.Barrier(3, timeout=120)
        ranks = FORK.Process(
            target=together, args=(lambda n: everyday_rank(job, n, store, relay, counted), 2)
        )
        ranks.start()
        counted.wait()
        for shard, faults in {1: ["reset"], 2: ["stall"], 3: [500], 5: ["truncate", "throttle"]}.items():
            store.script(f"s3://bucket/train/{shard:03}.tar", *faults, after=1000)
        before = store.counts()
        counted.wait()
        counted.wait()
        spans = [[span.name, span.attributes] for span in relay.spans]
        facts = {"time": time.time() - 1, "served": asdict(store.counts() - before), "spans": spans}
        (job.folder / "facts.json").write_text(json.dumps(facts))
        ranks.join()


def demo(job):
    """The script of `docker compose up`, with its environment, and torchrun's."""
    service = yaml.safe_load((REPOSITORY / "docker-compose.yml").read_text())["services"]["demo"]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update(
        service["environment"] | meeting, SHARDSCOPE_PROMETHEUS_HOST="127.0.0.1", WORLD_SIZE="2"
    )
    del os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"]
    tempfile.tempdir = str(job.folder)
    import torch._dynamo  # noqa: F401 - each rank's optimizer would import it

    def rank(number):
        port = PORTS["demo"][number] - number
        os.environ.update(RANK=str(number), LOCAL_RANK=str(number), SHARDSCOPE_PROMETHEUS_PORT=str(port))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        runpy.run_path(str(REPOSITORY / service["command"][-1]), run_name="__main__")

    ranks = [FORK.Process(target=rank, args=(number,)) for number in range(2)]
    for each in ranks:
        each.start()
    # A first scrape can come after a whole epoch, and a rate needs a rise between two. The offset puts that
    # rise inside the whole seconds that the tests look at.
    seen(job, "shardscope_object_trees_total{RUN} offset 2s > 0", patience=150)
    seen(job, 'count(rate(shardscope_samples_total{RUN, dataset=~"steady|flaky"}[1m] offset 2s) > 0) == 4')
    for each in ranks:
        each.terminate()
    for each in ranks:
        each.join()


if __name__ == "__main__":
    play([everyday, demo])

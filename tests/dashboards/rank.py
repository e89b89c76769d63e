"""One rank of the live test. It prints its /metrics URL, works when told to, and lives until stdin closes."""

import json
import os
import sys
import time

import numpy as np

import shardscope
from shardscope.testing.store import Issuer
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events

issuer_url, cache_dir = sys.argv[1:]
access = {
    "credentials": Issuer(issuer_url),
    "refresh": shardscope.Refresh(fraction=1 / 3600, retry_seconds=0.5),
}
url = shardscope.observe(0, run="live")
dataset = shardscope.StreamingDataset("s3://bucket/train/", name="train", cache_dir=cache_dir, **access)
lease = shardscope.leases.LeasePlanner(max_microshards=1).lease(
    dataset.view, run="live", window=0, peer=url, budget=1e9, now=time.time()
)
leased = shardscope.StreamingDataset("s3://bucket/train/", name="leased", lease=lease, **access)
# A counter with a `name` has no series until it is added to, and Prometheus must see it at zero first.
for direction in ("in", "out"):
    events.add(catalogue.PIPELINE_ITEMS, 0, dataset="train", name="is_good", direction=direction)
print(url, flush=True)
sys.stdin.readline()

samples = 0
loader = shardscope.DataLoader(dataset, batch_size=4, num_workers=1, multiprocessing_context="fork")
for _ in range(2):
    for batch in loader:
        samples += len(batch["cls"])
        time.sleep(0.01)
        events.add(catalogue.PIPELINE_SECONDS, 0.001, dataset="train", name="is_good")
        for direction, items in {"in": 4, "out": 1}.items():
            events.add(catalogue.PIPELINE_ITEMS, items, dataset="train", name="is_good", direction=direction)
        for kind, tokens in {"real": 90, "padding": 10}.items():
            events.add(catalogue.PACKED_TOKENS, tokens, dataset="train", kind=kind)
list(shardscope.DataLoader(leased, batch_size=4))

trees = f"s3://bucket/trees/{os.getpid()}/"
tree = shardscope.objects.push({"weights": np.arange(1000)}, trees, **access)
shardscope.objects.pull(tree, trees, **access)

print(json.dumps({"samples": samples, "reconnects": shardscope.stats().watchdog_reconnects}), flush=True)
sys.stdin.read()

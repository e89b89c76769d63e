"""The job behind `docker compose up`: it trains for ever, so that the dashboards have something to show.

Run it under torchrun. It starts its own stores, and configures no telemetry: the environment does.
"""

import itertools
import random
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist

import shardscope
from shardscope.testing import Faults, FaultStore, tar_bytes

TRAIN = "s3://bucket/train/"
SHARDS, SAMPLES_PER_SHARD, SAMPLE_BYTES = 8, 64, 32 * 1024
STEP_SECONDS = 0.05  # in place of an accelerator's work
STEADY = Faults(latency=0.005, key_lifetime=900)
FLAKY = Faults(latency=0.03, rate=20e6, reset=0.2, truncate=0.2, stall=0.1, throttle=0.02)


def shard(number: int) -> bytes:
    content = random.Random(number)  # the same on every rank
    return tar_bytes(
        {"__key__": f"{number}-{n}", "bin": content.randbytes(SAMPLE_BYTES), "cls": str(n % 10)}
        for n in range(SAMPLES_PER_SHARD)
    )


def upload(store: FaultStore) -> None:
    for number in range(SHARDS):
        store.put(f"{TRAIN}{number}.tar", shard(number))


def access(store: FaultStore) -> dict[str, Any]:
    return {"endpoint_url": store.endpoint, "credentials": store.issuer, "region": "us-east-1"}


def decode(sample: dict[str, Any]) -> tuple[torch.Tensor, int]:
    return torch.frombuffer(bytearray(sample["bin"]), dtype=torch.uint8)[:256] / 255, int(sample["cls"])


def is_even(sample: dict[str, Any]) -> bool:
    return int(sample["cls"]) % 2 == 0


def tokenize(sample: dict[str, Any]) -> list[int]:
    return list(sample["bin"][: 50 + 20 * int(sample["cls"])])


def packed_tokens(store: FaultStore, cache_dir: str) -> shardscope.DataLoader:
    """Two sources without end, so that the Pipeline dashboard has stages, shares and laps."""
    web, code = (
        shardscope.StreamingDataset(TRAIN, name=name, cache_dir=cache_dir, **access(store))
        for name in ("web", "code")
    )
    sources = shardscope.mix({web.filter(is_even): 7, code: 3}, until="forever", name="text")
    return shardscope.DataLoader(sources.map(tokenize).pack(256), batch_size=2, num_workers=1)


def train(steady: FaultStore, flaky: FaultStore, cache_dir: str) -> None:
    datasets = [
        shardscope.StreamingDataset(
            TRAIN,
            name="steady",
            shuffle=True,
            transform=decode,
            refresh=shardscope.Refresh(fraction=0.1),
            cache_dir=cache_dir,
            cache_bytes="12MiB",  # less than the data, so that there are misses and evictions too
            **access(steady),
        ),
        shardscope.StreamingDataset(
            TRAIN, name="flaky", transform=decode, batches_per_epoch=32, **access(flaky)
        ),
    ]
    loaders = [
        shardscope.DataLoader(each, batch_size=8, num_workers=1, persistent_workers=True) for each in datasets
    ]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    text = iter(packed_tokens(steady, cache_dir))
    for epoch in itertools.count():
        for inputs, classes in itertools.chain(*loaders):
            next(text)
            optimizer.zero_grad()
            torch.autograd.backward(torch.nn.functional.cross_entropy(model(inputs), classes))
            optimizer.step()
            time.sleep(STEP_SECONDS)
        if dist.get_rank() == 0 and epoch % 5 == 0:
            shardscope.objects.push(model.state_dict(), "s3://bucket/checkpoints/", **access(steady))
            print(f"Epoch {epoch}. {shardscope.diagnose()}", flush=True)


def main() -> None:
    dist.init_process_group("gloo")
    shardscope.observe()
    # A fault store listens on loopback and ends with its owner, so each rank has its own copy of the data.
    with (
        FaultStore(STEADY) as steady,
        FaultStore(FLAKY, seed=dist.get_rank()) as flaky,
        tempfile.TemporaryDirectory() as cache_dir,
    ):
        upload(steady)
        upload(flaky)
        shardscope.index(TRAIN, target_bytes="512KiB", **access(steady))
        train(steady, flaky, cache_dir)


if __name__ == "__main__":
    main()

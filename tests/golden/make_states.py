"""Writes loader-v2/: states of version 2, each with the batches that follow it. Run once for a new version.

python -m tests.golden.make_states FOLDER
"""

import json
import os
import random
import sys
from pathlib import Path

import shardscope
from shardscope.testing import FaultStore
from tests.golden import make_orders
from tests.pipeline.support import loader_of, take

STEPS = 6


def source(name, **options):
    dataset = shardscope.StreamingDataset(
        f"s3://bucket/{name}/", shuffle=True, shuffle_bytes=9000, block_bytes=3000, **options
    )
    return dataset.map(lambda sample: int(sample["cls" if name == "tar" else "n"]))


def packed(split, **place):
    tokens = source("jsonl", uneven="keep", **place).filter(lambda _: random.random() < 0.8)
    return (
        tokens.map(lambda n: [n] * (n % 5 + 1))
        .pack(8, split=split)
        .map(lambda pack: pack["input_ids"].tolist())
    )


def endless(**place):
    parts = {
        source("tar", manifest=False, uneven="keep", **place): 2,
        source("parquet", **place).flat_map(lambda n: [n, -n]): 1,
    }
    return shardscope.mix(parts, 3, until="forever", partitions=2, block_bytes=40_000).map(
        lambda n: (n, random.randrange(9))
    )


# Each with its batch size, and the numbers of ranks that it goes through.
CASES = {
    "packed": (lambda **place: packed(True, **place), 1, (2, 3, 1)),
    "fitted": (lambda **place: packed(False, **place), 1, (1, 2)),
    "buckets": (lambda **place: source("parquet", uneven="keep", **place).bucket(int, 120), 1, (2, 1)),
    "endless": (endless, 3, (2, 1)),
    "partitions": (lambda **place: source("parquet", partitions=4, **place), 2, (4, 2)),
    "split": (
        lambda **place: source("tar", uneven="keep", **place).split({"a": 0.7, "b": 0.3})["a"],
        2,
        (1, 2),
    ),
}


def loaders(case, ranks, state):
    build, batch_size, _ = CASES[case]
    return [loader_of(build(rank=rank, world_size=ranks), batch_size, state=state) for rank in range(ranks)]


def rest(case, state):
    return json.loads(json.dumps([take(each, STEPS) for each in loaders(case, CASES[case][2][-1], state)]))


def main(out):
    with FaultStore() as store:
        os.environ.update(store.env())
        make_orders.upload(store, out.with_name("orders-v1"))
        for case, (_, _, layouts) in CASES.items():
            state = None
            for ranks in layouts[:-1]:
                running = loaders(case, ranks, state)
                for each in running:
                    take(each, 2)
                state = shardscope.merge_states([each.state_dict() for each in running])
            (out / f"{case}.json").write_text(json.dumps({"state": state, "rest": rest(case, state)}) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Writes orders-v1/: the orders, states and public signatures of the release that it is run with.

python -m tests.golden.make_orders FOLDER
"""

import dataclasses
import gzip
import hashlib
import inspect
import io
import itertools
import json
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardscope
from shardscope.testing import FaultStore, tar_bytes

HERE = Path(__file__).parent
COUNTS = (13, 1, 9, 17, 6)
STOP = 2  # batches before the state is saved
SCANNED = ("tar", "tgz", "jsonl")
COUNTED = ("parquet", "npy", "mds", "litdata")

# Ranks, workers and batch size.
ONE, WORKERS, RANKS = (1, 0, 4), (1, 3, 2), (2, 2, 3)


def cases():
    """Each is a dataset, the layout that it starts on, and the one that it resumes on."""
    for name, shuffle in itertools.product(SCANNED, (False, True)):
        yield {"data": [name], "shuffle": shuffle, "manifest": False, "layouts": [ONE, ONE]}
    for name, shuffle in itertools.product(SCANNED + COUNTED, (False, True)):
        yield {"data": [name], "shuffle": shuffle, "layouts": [ONE, (2, 0, 3)]}
    for manifest in (False, None):
        shuffled = {"shuffle": True, "manifest": manifest}
        for options in ({"uneven": "keep"}, {"batches_per_epoch": 11}):
            yield {"data": ["tar"], **shuffled, **options, "layouts": [RANKS, RANKS]}
        yield {"data": ["jsonl"], **shuffled, "layouts": [WORKERS, WORKERS]}
        for until, shuffle in itertools.product(("first", "all"), (False, True)):
            blend = {"data": ["tar", "jsonl"], "until": until, "shuffle": shuffle, "manifest": manifest}
            yield {**blend, "layouts": [WORKERS if shuffle else ONE] * 2}
        yield {"data": ["tgz", "jsonl"], **shuffled, "batches_per_epoch": 15, "layouts": [(2, 0, 3)] * 2}
    for uneven in ("drop", "pad"):
        yield {"data": ["tar"], "shuffle": True, "uneven": uneven, "layouts": [(3, 0, 2), WORKERS]}
    yield {"data": ["tar"], "shuffle": True, "batches_per_epoch": 9, "layouts": [(2, 0, 3), (3, 0, 1)]}
    yield {"data": ["parquet", "tar", "npy"], "shuffle": True, "until": "all", "layouts": [(2, 0, 3), ONE]}


def name_of(case):
    return " ".join(f"{key}={value}" for key, value in case.items())


def shown(sample):
    return hashlib.sha256(
        repr(sorted(sample.items()) if isinstance(sample, dict) else sample).encode()
    ).hexdigest()[:4]


def loader(case, layout, rank):
    (ranks, workers, batch_size), datasets = layout, []
    for name in case["data"]:
        options = {
            key: case[key] for key in ("shuffle", "manifest", "uneven", "batches_per_epoch") if key in case
        }
        options |= {"sequence_length": 2} if name == "npy" else {}
        window = 12_000 if name in ("tar", "tgz") else 2000
        place = {"rank": rank, "world_size": ranks, "seed": 3, "shuffle_bytes": window}
        datasets.append(
            shardscope.StreamingDataset(f"s3://bucket/{name}/", transform=shown, **options, **place)
        )
    blend = dict(zip(datasets, (3, 1, 0.7), strict=False))
    dataset = shardscope.mix(blend, 5, until=case.get("until", "first")) if len(blend) > 1 else datasets[0]
    dataset.set_epoch(1)
    return shardscope.DataLoader(dataset, batch_size, num_workers=workers, collate_fn=" ".join)


def first_part(case):
    """Each rank's batches, and its state after the first few."""
    layout, batches, states = case["layouts"][0], [], []
    for rank in range(layout[0]):
        running = loader(case, layout, rank)
        each = iter(running)
        head = list(itertools.islice(each, STOP))
        states.append(running.state_dict())
        batches.append([*head, *each])
    return batches, states


def rest(case, states):
    layout, batches = case["layouts"][1], []
    for rank in range(layout[0]):
        resumed = loader(case, layout, rank)
        resumed.load_state_dict(states[rank if case.get("manifest") is False else 0])
        batches.append(list(resumed))
    return batches


def upload(store, folder):
    roots = [*(folder / "data").iterdir(), HERE / "formats/mds", HERE / "formats/litdata"]
    for path in (path for root in roots for path in root.iterdir()):
        store.put(f"s3://bucket/{path.parent.name}/{path.name}", path.read_bytes())


def write_data(folder):
    for shard, (end, count) in enumerate(zip(itertools.accumulate(COUNTS), COUNTS, strict=True)):
        numbers, table, array = range(end - count, end), io.BytesIO(), io.BytesIO()
        tar = tar_bytes({"__key__": f"{n:03}", "cls": b"%d" % n} for n in numbers)
        pq.write_table(pa.table({"n": list(numbers)}), table, row_group_size=4)
        np.save(array, np.repeat(np.array(numbers, "uint16"), 2))
        lines = "".join(f'{{"n": {n}}}\n' for n in numbers).encode()
        files = {"tar": tar, "tgz": gzip.compress(tar), "jsonl": lines}
        for name, data in (files | {"parquet": table.getvalue(), "npy": array.getvalue()}).items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            (folder / name / f"{shard}.{name}").write_bytes(data)
    for name in SCANNED:
        shardscope.index(folder / name, target_bytes=50 if name == "jsonl" else 5000)


def signatures():
    """Every public callable's parameters, and every public attribute of the classes."""
    from shardscope import leases, objects, plan, testing
    from shardscope.pytorch import lightning

    found = {}

    def note(name, value):
        try:
            parameters = inspect.signature(value).parameters.values() if callable(value) else ()
        except ValueError:  # a built-in, such as an exception
            parameters = ()
        simple = (bool, int, float, str, type(None))
        found[name] = [
            [p.name, p.kind.name, repr(p.default) if isinstance(p.default, simple) else None]
            for p in parameters
        ]

    for module in (shardscope, leases, objects, plan, testing, lightning):
        for name in module.__all__:
            value = getattr(module, name)
            note(f"{module.__name__}.{name}", value)
            ours = [k for k in getattr(value, "__mro__", ()) if k.__module__.startswith("shardscope")]
            for member in {m for k in ours for m in vars(k) if not m.startswith("_")}:
                note(f"{module.__name__}.{name}.{member}", getattr(value, member))
    return found | {f"stats.{field.name}": [] for field in dataclasses.fields(shardscope.stats())}


def main(out):
    write_data(out / "data")
    with FaultStore() as store, (out / "orders.jsonl").open("w") as orders:
        os.environ.update(store.env())
        upload(store, out)
        for case in cases():
            batches, states = first_part(case)
            line = {"case": name_of(case), "batches": batches, "states": states, "rest": rest(case, states)}
            print(json.dumps(line), file=orders)
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(signatures().items()))
    (out / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

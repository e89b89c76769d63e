"""How far one worker's memory grows, against its budget: python -m benchmarks.memory"""

import io
import itertools
import multiprocessing
import os
import random
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardscope
from shardscope import StreamingDataset, mix

MIB = 2**20


def tars(folder, sizes, shards):
    folder.mkdir()
    with tarfile.open(folder / "0.tar", "w") as archive:
        for number, size in enumerate(sizes):
            member = tarfile.TarInfo(f"{number}.bin")
            member.size = size
            archive.addfile(member, io.BytesIO(bytes(size)))
    for shard in range(1, shards):
        os.link(folder / "0.tar", folder / f"{shard}.tar")
    shardscope.index(folder)
    return folder


def repeated_strings(folder):
    texts = pa.array([f"{n:04}" + "c" * 8000 for n in range(100)])
    column = pa.DictionaryArray.from_arrays(pa.array(np.arange(100_000) % 100), texts)
    pq.write_table(pa.table({"text": column}), folder / "a.parquet", store_schema=False)
    return folder / "a.parquet"


def mebibytes(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def growth(dataset, batches, batch_size):
    """The worker's peak resident memory, over what it had when it began. The trainer gets the bytes."""
    began = multiprocessing.RawValue("d")

    def note_start(_):
        Path("/proc/self/clear_refs").write_text("5")
        began.value = mebibytes("self", "VmRSS")

    options = {"worker_init_fn": note_start, "collate_fn": list, "multiprocessing_context": "fork"}
    running = iter(shardscope.DataLoader(dataset, batch_size, num_workers=1, **options))
    for _ in itertools.islice(running, batches):
        pass
    (worker,) = multiprocessing.active_children()
    return mebibytes(worker.pid, "VmHWM") - began.value


def cases(root):
    """Each with its largest sample, and the batches and batch size to read."""
    images, texts = tars(root / "images", [100_000] * 320, 16), tars(root / "texts", [4000] * 250, 16)
    draw = random.Random(0)
    clips = tars(root / "clips", [draw.randrange(5, 51) * 10**6 for _ in range(16)], 10)
    for manifest, how in ((None, "with"), (False, "without")):

        def sources(folder, count, manifest=manifest, **options):
            options |= {"shuffle": True, "manifest": manifest}
            return {StreamingDataset(folder, seed=n, name=str(n), **options): 1 for n in range(count)}

        yield f"a mix of 100, {how} manifests", mix(sources(images, 100)), 100_000, 400, 8
        yield f"clips of 5 to 50 MB, {how} a manifest", *sources(clips, 1), 50 * 10**6, 50, 1
        endless = mix(sources(texts, 1000, shuffle_bytes="1MiB"), until="forever")
        yield f"an endless mix of 1,000 with windows of 1 MiB, {how} manifests", endless, 4000, 400, 8
    yield (
        "16 partitions in one worker",
        StreamingDataset(images, shuffle=True, partitions=16),
        100_000,
        400,
        8,
    )
    yield (
        "1 MB of Parquet that holds 800 MB of text",
        StreamingDataset(repeated_strings(root), shuffle=True),
        8000,
        400,
        8,
    )


def main():
    os.environ["SHARDSCOPE_LOG_LEVEL"] = "error"
    print("| case | growth | limit | |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        for name, dataset, largest, batches, batch_size in cases(Path(root)):
            limit = (1.25 * shardscope.ReadAhead().budget_bytes + 2 * largest) / MIB
            grown = growth(dataset, batches, batch_size)
            outcome = "met" if grown <= limit else "**missed**"
            print(f"| {name} | {grown:.0f} MiB | {limit:.0f} MiB | {outcome} |", flush=True)


if __name__ == "__main__":
    main()

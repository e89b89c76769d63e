"""What a start costs as data grows: each case at one size and at ten times that, against the fault store.

python -m benchmarks.startup [--scale 0.1] [CASE ...]

Requests and bytes are the store's own counts. Each row runs in a new process, whose growth is its memory.
The loose files' peers come from `benchmarks/run`, which installs them.
"""

import argparse
import gzip
import io
import itertools
import json
import multiprocessing
import os
import re
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardscope
from benchmarks.harness import peers
from shardscope.plan.manifest import MANIFEST_NAME, Manifest, Shard
from shardscope.testing import Faults, FaultStore, tar_bytes

URL = "s3://bucket/data/"
BATCH = 64


def texts(megabytes):
    """Lists of a megabyte of documents, which compress to about half."""
    chance = np.random.default_rng(0)
    for _ in range(max(round(megabytes), 1)):
        yield [chance.bytes(1000).hex() for _ in range(500)]


def ours(samples=None, **options):
    """Reads that many samples, or all. With 0, it only builds the dataset."""
    dataset = shardscope.StreamingDataset(URL, **options)
    return 0 if samples == 0 else sum(1 for _ in itertools.islice(dataset, samples))


def litdata_raw():
    import boto3
    import litdata
    from litdata.raw.indexer import FileIndexer, FileMetadata
    from torch.utils.data import DataLoader

    class Listed(FileIndexer):
        """Its own indexer lists through s3fs, which is not among the peers."""

        def build_or_load_index(self, *_):
            pages = (
                boto3.client("s3").get_paginator("list_objects_v2").paginate(Bucket="bucket", Prefix="data/")
            )
            files = (file for page in pages for file in page["Contents"])
            return [FileMetadata(f"s3://bucket/{file['Key']}", file["Size"]) for file in files]

    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # the fault store has no TLS
    with tempfile.TemporaryDirectory() as cache:
        dataset = litdata.StreamingRawDataset(URL, cache_dir=cache, indexer=Listed())
        return sum(map(len, DataLoader(dataset, BATCH, shuffle=True, collate_fn=list)))


def s3torchconnector():
    from s3torchconnector import S3ClientConfig, S3MapDataset
    from torch.utils.data import DataLoader

    dataset = S3MapDataset.from_prefix(
        URL,
        region="us-east-1",
        endpoint=os.environ["AWS_ENDPOINT_URL"],
        transform=lambda file: file.read(),
        s3client_config=S3ClientConfig(force_path_style=True),
    )
    return sum(map(len, DataLoader(dataset, BATCH, shuffle=True, collate_fn=list)))


def parquet_files(store, folder, scale):
    count = round(5000 * scale)
    pq.write_table(pa.table({"id": range(100), "text": ["a"] * 100}), file := io.BytesIO())
    for number in range(count):
        (folder / f"{number:05}.parquet").write_bytes(file.getvalue())
    size, cache = f"{count:,} files", {"samples": 0, "cache_dir": store.root / f"cache-{count}"}
    yield size, "start, no manifest", ours, cache
    yield size, "start, warm cache", ours, cache
    shardscope.index(URL)
    yield size, "start, indexed", ours, {"samples": 0}


def parquet_column(store, folder, scale):
    groups, chance = round(800 * scale), np.random.default_rng(0)
    table = pa.table({f"c{number}": chance.random(50 * groups) for number in range(40)})
    pq.write_table(table, folder / "a.parquet", row_group_size=50)
    footer = pq.read_metadata(folder / "a.parquet")
    column = sum(footer.row_group(number).column(0).total_compressed_size for number in range(groups))
    shardscope.index(URL)
    manifest = (folder / MANIFEST_NAME).stat().st_size
    parts = {"column": column, "footer": footer.serialized_size, "manifest": manifest}
    size = ", ".join(f"{name} {count / 1e6:.2f} MB" for name, count in parts.items())
    yield size, "epoch of one column", ours, {"columns": ["c0"]}


def compressed_shard(store, folder, scale):
    with open(path := folder / "a.jsonl.gz", "wb") as file:
        for some in texts(1750 * scale):
            file.write(gzip.compress("".join(json.dumps(text) + "\n" for text in some).encode(), 1))
    size = f"{path.stat().st_size / 1e6:,.0f} MB"
    shardscope.index(URL)
    first_batch = {"samples": BATCH, "rank": 15, "world_size": 16}
    yield size, "epoch", ours, {}
    yield size, "first batch, rank 15 of 16", ours, first_batch
    stored = Manifest.loads((folder / MANIFEST_NAME).read_bytes(), "")
    entries = ((Shard(**shard.facts()), microshards) for shard, microshards in stored.entries())
    store.put(URL + MANIFEST_NAME, Manifest(stored.format, entries).dumps())
    yield size, "epoch, no block hashes", ours, {}


def row_group(store, folder, scale):
    column = pa.chunked_array(map(pa.array, texts(500 * scale)))
    pq.write_table(pa.table({"text": column}), folder / "a.parquet", row_group_size=len(column))
    yield f"{(folder / 'a.parquet').stat().st_size / 1e6:,.0f} MB", "epoch", ours, {}


def tiny_tars(store, folder, scale):
    count = round(20_000 * scale)
    for number in range(count):
        (folder / f"{number:05}.tar").write_bytes(tar_bytes([{"__key__": str(number), "txt": "a"}]))
    yield f"{count:,} tars", "first batch, shuffled", ours, {"samples": BATCH, "shuffle": True}


def loose_files(store, folder, scale):
    count, data = round(5000 * scale), np.random.default_rng(0).bytes(110_000)
    for number in range(count):
        store.put(f"{URL}class{number % 10}/{number}.jpg", data)
    store.set_faults(Faults(latency=0.03))
    size = f"{count:,} of 110 KB, 30 ms"
    for _ in range(7):  # in turns, since these two differ by less than one run does from the next
        yield size, "epoch", ours, {"format": "files", "shuffle": True}
        yield size, "epoch, litdata raw", litdata_raw, {}
    yield size, "epoch, s3torchconnector", s3torchconnector, {}
    store.set_faults(Faults())


CASES = {
    case.__name__: case
    for case in (parquet_files, parquet_column, compressed_shard, row_group, tiny_tars, loose_files)
}


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure(read, options):
    """Imports are left out of the figures."""
    peers.make_importable()
    __import__(
        {litdata_raw: "litdata", s3torchconnector: "s3torchconnector"}.get(read, "shardscope.pytorch.dataset")
    )
    resident, cpu, began = megabytes("VmRSS"), time.process_time(), time.perf_counter()
    samples = read(**options)
    return samples, megabytes("VmHWM") - resident, time.process_time() - cpu, time.perf_counter() - began


def row(store, read, options):
    before = store.counts()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            samples, memory, cpu, seconds = process.submit(measure, read, options).result()
        except ModuleNotFoundError as error:
            return f"{error.name} is not installed | | | | |"
    used = store.counts() - before
    counts = f"{samples:,} | {used.requests:,} | {used.bytes_sent / 1e6:,.2f}"
    return f"{counts} | {memory:.0f} | {cpu:.2f} | {seconds:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    arguments = parser.parse_args()
    print("| case | size | what | samples | requests | MB fetched | peak MB | CPU seconds | seconds |")
    print("|---|---|---|---|---|---|---|---|---|")
    with FaultStore() as store:
        os.environ.update(store.env())
        for name, scale in itertools.product(
            arguments.cases or CASES, (arguments.scale / 10, arguments.scale)
        ):
            (folder := store.root / "bucket/data").mkdir(parents=True)
            for size, what, read, options in CASES[name](store, folder, scale):
                print(f"| {name} | {size} | {what} | {row(store, read, options)} |", flush=True)
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()

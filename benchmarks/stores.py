"""Each store beside S3, and Parquet on the hub beside `datasets` streaming: `python -m benchmarks.stores`.

All read from the fault store at 30 ms and 90 MB/s a connection, with the hub's limits for an anonymous user.
Each run has its own process and no workers, and is timed from building the dataset to its last sample.
"""

import argparse
import io
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness.model import WORK
from shardscope import checks
from shardscope.testing import Faults, FaultStore, tar_bytes

FAULTS = Faults(latency=0.03, rate=90e6, resolve_limit=3000, api_limit=500)
REPOSITORY = "hf://datasets/org/corpus"
TARS = {scheme: f"{scheme}://bucket/tars/" for scheme in ("s3", "gs", "az")} | {"hf": f"{REPOSITORY}/tars/"}
PARQUET = f"{REPOSITORY}/data/*.parquet"
FILES = 16
SAMPLE_BYTES = 100_000
ROW_BYTES = 4000  # and 1,000 rows in a group, as in FineWeb
LEAST_SHARE_OF_S3 = 0.9
LEAST_SPEEDUP = 2


def write_tars(store, size):
    """Returns the bytes of payload."""
    count = max(size // FILES // SAMPLE_BYTES, 1)
    shard = tar_bytes({"__key__": str(n), "bin": random.randbytes(SAMPLE_BYTES)} for n in range(count))
    for root in (TARS["s3"], TARS["hf"]):
        store.put(f"{root}README.md", b"Random bytes.")
        for number in range(FILES):
            store.put(f"{root}{number:02}.tar", shard)
    return FILES * count * SAMPLE_BYTES


def write_parquet(store, size):
    import pyarrow as pa
    import pyarrow.parquet as pq

    count, file = max(size // FILES // ROW_BYTES, 1), io.BytesIO()
    texts = [random.randbytes(ROW_BYTES // 2).hex() for _ in range(count)]
    pq.write_table(pa.table({"id": range(count), "text": texts}), file, row_group_size=1000)
    for number in range(FILES):
        store.put(f"{REPOSITORY}/data/{number:02}.parquet", file.getvalue())
    return FILES * count * ROW_BYTES


def read(side):
    """Runs in a process of its own. Returns the bytes of payload and the seconds, without any import."""
    import pyarrow.parquet  # noqa: F401

    if side == "datasets":
        import datasets

        datasets.config.USE_PARQUET_EXPORT = False  # that would ask the hub's viewer, on another host

        def build():
            files = {"train": "data/*.parquet"}
            return datasets.load_dataset("org/corpus", data_files=files, split="train", streaming=True)
    else:
        from shardscope import StreamingDataset, open

        if side in TARS:  # loading botocore or a token's library would otherwise count, and most against S3
            open(f"{TARS[side]}README.md").close()

        def build():
            return StreamingDataset(TARS.get(side, PARQUET))

    field, began = "bin" if side in TARS else "text", time.perf_counter()
    return sum(len(sample[field]) for sample in build()), time.perf_counter() - began


def rate(store, side, payload, peers):
    """MB/s of one run, and the resolves that it spent."""
    clouds = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_", "HF_", "HUGGING_FACE_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(clouds)}
    for scheme in TARS:
        env |= store.env(scheme)
    if side == "datasets":
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(peers), env.get("PYTHONPATH")]))
    store.set_faults(FAULTS)  # which renews the hub's quotas
    before = store.counts()
    with tempfile.TemporaryDirectory() as home:
        env |= {"HF_HOME": home, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        command = [sys.executable, "-m", "benchmarks.stores", "--side", side]
        output = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
    count, seconds = json.loads(output.splitlines()[-1])
    if count != payload:
        sys.exit(f"{side} read {count:,} bytes of {payload:,}.")
    return count / seconds / 1e6, (store.counts() - before).resolves


def compare(store, sides, payload, arguments, least):
    """Prints a row for each side, beside the first. They take turns. Returns whether all reach `least`."""
    runs = {side: [] for side in sides}
    for _ in range(arguments.runs):
        for side in sides:
            runs[side].append(rate(store, side, payload, arguments.peers))
    print(f"\n| {payload / 1e6:,.0f} MB | median MB/s | each run | resolves | to {sides[0]} | target |")
    print("|---" * 6 + "|")
    medians = {side: statistics.median(each for each, _ in found) for side, found in runs.items()}
    ratios = {side: median / medians[sides[0]] for side, median in medians.items()}
    for side, found in runs.items():
        each = ", ".join(f"{run:.0f}" for run, _ in found)
        target = "" if side == sides[0] else f"{least}: {'met' if ratios[side] >= least else 'MISSED'}"
        print(f"| {side} | {medians[side]:.0f} | {each} | {found[-1][1]} | {ratios[side]:.2f} | {target} |")
    return all(ratios[side] >= least for side in sides[1:])


def installed_peers():
    wanted, folder = Path(__file__).with_name("stores-peers.txt"), WORK / "stores-peers"
    stamp = folder / wanted.name
    if not stamp.exists() or stamp.read_text() != wanted.read_text():
        shutil.rmtree(folder, ignore_errors=True)
        options = ["--quiet", "--no-deps", "--target", folder, "--requirement", wanted]
        subprocess.run([sys.executable, "-m", "pip", "install", *options], check=True)
        shutil.copy(wanted, stamp)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tar-bytes", default="2GB")
    parser.add_argument("--parquet-bytes", default="512MB")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--peers", type=Path, help="A folder that has `datasets`. By default it is installed."
    )
    parser.add_argument("--side", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        print(json.dumps(read(arguments.side)))
        return
    arguments.peers = arguments.peers or installed_peers()
    with FaultStore(FAULTS) as store:
        tars = write_tars(store, checks.byte_size("--tar-bytes", arguments.tar_bytes))
        rows = write_parquet(store, checks.byte_size("--parquet-bytes", arguments.parquet_bytes))
        met = compare(store, list(TARS), tars, arguments, LEAST_SHARE_OF_S3)
        met &= compare(store, ["datasets", "shardscope"], rows, arguments, LEAST_SPEEDUP)
    sys.exit(not met)


if __name__ == "__main__":
    main()

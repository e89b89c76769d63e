"""The same seeded samples in each loader's format, each written by that format's own writer."""

import functools
import io
import itertools
import json
import multiprocessing
import os
import random
import shutil
import tarfile
from concurrent.futures import ProcessPoolExecutor

from benchmarks.harness import peers
from shardscope.testing import FaultStore, tar_bytes

CHUNK_BYTES = 64 * 2**20  # what litdata and mosaicml-streaming both advise


def prefix(corpus, layout):
    return f"{corpus.name}-{corpus.shards}x{corpus.samples_per_shard}/{layout}/"


def prepare(root, corpus, layout):
    """Make the files unless they are there, and read them, so that the store serves them from memory."""
    folder = root / "bucket" / prefix(corpus, layout)
    if layout in ("indexed", "tenfold"):
        prepare(root, corpus, "tar")
    if layout == "litdata-tenfold":
        prepare(root, corpus, "litdata")
    made = folder.with_suffix(".made")
    if not made.exists():
        print(f"Making {prefix(corpus, layout)}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:  # writers import torch
            apart.submit(_WRITERS[layout], corpus, folder).result()
        os.sync()  # or the disk would be busy during the first runs
        made.touch()
    if layout not in ("indexed", "tenfold", "litdata-tenfold"):
        for path in folder.iterdir():
            path.read_bytes()


@functools.cache
def payloads_in_memory(folder):
    payloads = []
    for path in sorted(folder.glob("*.tar")):
        with tarfile.open(path) as archive:
            payloads += [
                archive.extractfile(member).read() for member in archive if member.name.endswith("bin")
            ]
    return payloads


def _photo(seed):
    """A JPEG of about ImageNet's mean dimensions and size."""
    import numpy as np
    from PIL import Image

    generator = np.random.default_rng(seed)
    shapes = Image.fromarray(generator.integers(0, 256, (12, 16, 3), np.uint8)).resize((500, 375))
    grainy = np.asarray(shapes) + generator.normal(0, 21, (375, 500, 1))
    buffer = io.BytesIO()
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def _samples(corpus):
    chance = random.Random(0)
    photos = [_photo(seed) for seed in range(32)] if corpus.jpeg else []
    noise = chance.randbytes(2**22)
    for number in range(corpus.samples):
        size = round(corpus.sample_bytes * chance.uniform(0.8, 1.2)) - 8
        start = chance.randrange(len(noise) - size)
        body = chance.choice(photos) if photos else noise[start : start + size]
        yield {"bin": body + number.to_bytes(8), "cls": number % 1000}


def _write_tars(corpus, folder):
    samples = (
        {"__key__": f"{number:09}", "bin": sample["bin"], "cls": str(sample["cls"])}
        for number, sample in enumerate(_samples(corpus))
    )
    for shard in range(corpus.shards):
        (folder / f"{shard:04}.tar").write_bytes(
            tar_bytes(itertools.islice(samples, corpus.samples_per_shard))
        )


def _link_tars(corpus, folder, copies=10):
    for copy, path in itertools.product(range(copies), folder.with_name("tar").iterdir()):
        os.link(path, folder / f"{copy}-{path.name}")


def _write_indexed(corpus, folder):
    import shardscope

    _link_tars(corpus, folder, copies=1)
    with FaultStore(root=folder.parents[2]) as store:
        os.environ.update(store.env())
        shardscope.index(f"s3://bucket/{prefix(corpus, 'indexed')}")


def _write_mds(corpus, folder):
    columns = {"bin": "bytes", "cls": "int"}
    with peers.import_mosaic().MDSWriter(out=str(folder), columns=columns, size_limit=CHUNK_BYTES) as writer:
        for sample in _samples(corpus):
            writer.write(sample)


def _write_litdata(corpus, folder):
    peers.make_importable()
    from litdata.streaming import Cache

    # What litdata.optimize writes through. Chunks hold what the tars hold, so they split evenly between
    # workers: litdata reads a chunk that two workers share several times slower.
    writer = Cache(str(folder), chunk_size=corpus.samples_per_shard)
    for number, sample in enumerate(_samples(corpus)):
        writer[number] = sample
    writer.done()
    writer.merge()


def _link_chunks(corpus, folder):
    once = folder.with_name("litdata")
    index, chunks = json.loads((once / "index.json").read_text()), []
    for number, chunk in enumerate(index["chunks"] * 10):
        chunks.append(chunk | {"filename": f"chunk-0-{number}.bin"})
        os.link(once / chunk["filename"], folder / chunks[-1]["filename"])
    (folder / "index.json").write_text(json.dumps(index | {"chunks": chunks}))


_WRITERS = {
    "tar": _write_tars,
    "tenfold": _link_tars,
    "indexed": _write_indexed,
    "mds": _write_mds,
    "litdata": _write_litdata,
    "litdata-tenfold": _link_chunks,
}

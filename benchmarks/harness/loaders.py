"""Each loader, set up as its documentation advises.

A function here does its imports, which are not timed, and returns `build(job, work)`, which is.
"""

import http.client
import importlib.util
import json
import multiprocessing
import os
import pkgutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from PIL import Image

from benchmarks.harness import data, peers
from benchmarks.harness.model import BATCH_SIZE, BEFORE, WORKERS
from benchmarks.harness.work import collate_for, sampler_for

CEILING_RANGE = 8 * 2**20
CEILING_CONNECTIONS = 16  # in each of WORKERS processes
_NOT_IMPORTED = {"cli", "testing", "lightning", "integrations", "demo_training", "kernel", "__main__"}


def import_what_all_need():
    """What torch, Pillow and the standard library would import during a run."""
    for name in ("encodings.idna", "multiprocessing.synchronize", "multiprocessing.queues", "numpy.random"):
        importlib.import_module(name)
    if importlib.util.find_spec("shardscope.images"):  # our decoder, which the peers are given too
        importlib.import_module("shardscope.images")
        importlib.import_module("shardscope.decoding.geometry").simd_resizer()
    Image.preinit()
    list(torch.utils.data.DataLoader([0]))


def _batches(dataset, work, loader=torch.utils.data.DataLoader, **options):
    return loader(
        dataset, batch_size=BATCH_SIZE, num_workers=WORKERS, collate_fn=collate_for(work), **options
    )


class _ByIndex(torch.utils.data.Dataset):
    def __init__(self, sample_at):
        self.sample_at = sample_at

    def __getitem__(self, index):
        return self.sample_at(index)


def _sampled(sample_at, job, work):
    """torch takes no sampler for the peers' own datasets, which are iterable."""
    return _batches(_ByIndex(sample_at), work, sampler=sampler_for(job))


class Generated(torch.utils.data.IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return self.generate()


def _my_share(items):
    return items[torch.utils.data.get_worker_info().id :: WORKERS]


def _keys(job):
    return [f"{job.url.removeprefix('s3://bucket/')}{path.name}" for path in sorted(job.folder.glob("*.tar"))]


def _untar(stream, work):
    sample = {}
    with tarfile.open(fileobj=stream, mode="r|", bufsize=2**16) as archive:
        for member in archive:
            sample[member.name.partition(".")[2]] = archive.extractfile(member).read()
            if len(sample) == 2:
                yield work(sample["bin"])
                sample = {}


def _shardscope():
    import shardscope
    import shardscope_telemetry

    # It imports its parts on first use, which would otherwise fall inside the timing.
    otlp = "opentelemetry.exporter.otlp.proto.http"
    for name in ("pyarrow.ipc", f"{otlp}.trace_exporter", f"{otlp}.metric_exporter"):
        importlib.import_module(name)
    for package in (shardscope, shardscope_telemetry):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if _NOT_IMPORTED.isdisjoint(module.name.split(".")):
                importlib.import_module(module.name)

    def build(job, work):
        entrant = job.entrant
        dataset = shardscope.StreamingDataset(
            str(job.folder) if entrant.local else job.url,
            shuffle=entrant.shuffle,
            transform=lambda sample: work(sample["bin"]),
            cache_dir=job.cache if entrant.warm_cache else None,
            **entrant.options,
        )
        dataset = dataset.filter(lambda _: True) if entrant.filtered else dataset
        return _batches(dataset, work, shardscope.DataLoader, sampler=sampler_for(job))

    return build


def _litdata():
    import litdata

    for name in ("boto3.s3.transfer", "obstore.store", "pyarrow.ipc"):
        importlib.import_module(name)

    # There is no setting for this, and without it litdata's fast client refuses a store without TLS.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True

    def build(job, work):
        # It raises its own read-ahead for remote data, up to 32 chunks.
        dataset = litdata.StreamingDataset(
            job.url.rstrip("/"),
            cache_dir=str(job.scratch),
            shuffle=job.entrant.shuffle,
            transform=lambda sample: work(sample[0 if job.entrant.sampled else "bin"]),
        )
        if job.entrant.sampled:
            return _sampled(dataset.__getitem__, job, work)
        return _batches(dataset, work, litdata.StreamingDataLoader)

    return build


def _mosaic():
    importlib.import_module("boto3.s3.transfer")
    streaming = peers.import_mosaic()

    def build(job, work):
        class Dataset(streaming.StreamingDataset):
            def get_item(self, *arguments, **options):
                return work(super().get_item(*arguments, **options)["bin"])

        dataset = Dataset(
            remote=job.url,
            local=str(job.scratch / "mosaic"),
            batch_size=BATCH_SIZE,
            predownload=4 * data.CHUNK_BYTES // job.corpus.sample_bytes,  # the default is under one shard
            download_retry=20,
            download_timeout=2 if job.entrant.faults.stall else 60,
        )
        return _sampled(dataset.get_item, job, work) if job.entrant.sampled else _batches(dataset, work)

    return build


def _webdataset():
    import webdataset

    def build(job, work):
        # Straight through curl, which starts faster than the `pipe:aws s3 cp` that private buckets need.
        urls = [f"{job.endpoint}/bucket/{key}" for key in _keys(job)]
        dataset = webdataset.WebDataset(urls, shardshuffle=False).map(lambda sample: work(sample["bin"]))
        return _batches(dataset, work)

    return build


def _s3torchconnector():
    import s3torchconnector

    def build(job, work):
        shards = s3torchconnector.S3IterableDataset.from_prefix(
            job.url,
            region="us-east-1",
            endpoint=job.endpoint,
            enable_sharding=True,
            s3client_config=s3torchconnector.S3ClientConfig(force_path_style=True),
        )
        return _batches(Generated(lambda: (item for shard in shards for item in _untar(shard, work))), work)

    return build


def _boto3_and_tarfile():
    import boto3

    def build(job, work):
        def generate():
            client = boto3.client("s3")
            for key in _my_share(_keys(job)):
                yield from _untar(client.get_object(Bucket="bucket", Key=key)["Body"], work)

        return _batches(Generated(generate), work)

    return build


def _energon():
    importlib.import_module("multistorageclient.providers.s3")
    import multistorageclient
    from megatron import energon

    def build(job, work):
        class Encoder(energon.TaskEncoder):
            decoder = None
            cookers = (energon.Cooker(energon.stateless(lambda sample: sample)),)

            @energon.stateless
            def encode_sample(self, sample):
                return work(sample["bin"])

            @energon.stateless
            def batch(self, samples):
                return collate_for(work)(samples)

        # Without its client's disk cache, each tar header and each member would be a request.
        store = {"type": "s3", "options": {"base_path": "bucket", "endpoint_url": job.endpoint}}
        settings = {
            "profiles": {"store": {"storage_provider": store, "caching_enabled": True}},
            "cache": {"location": str(job.scratch / "cache"), "size": "50G", "check_source_version": False},
        }
        (job.scratch / "msc.json").write_text(json.dumps(settings))
        os.environ["MSC_CONFIG"] = str(job.scratch / "msc.json")
        dataset = energon.get_val_dataset(  # one pass in stored order, as the others make
            job.url.replace("s3://bucket", "msc://store"),
            split_part="train",
            worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=WORKERS),
            batch_size=BATCH_SIZE,
            task_encoder=Encoder(),
        )
        # Forked workers would all use this process's open connection, and get each other's answers.
        multistorageclient.resolve_storage_client("msc://store")[0]._storage_provider._s3_client.close()
        return energon.get_loader(dataset)

    return build


def _datasets():
    import datasets

    for name in ("datasets.packaged_modules.webdataset.webdataset", "fsspec.implementations.http"):
        importlib.import_module(name)

    def build(job, work):
        urls = [f"{job.endpoint}/bucket/{key}" for key in _keys(job)]
        dataset = datasets.load_dataset(
            "webdataset", data_files=urls, split="train", streaming=True, cache_dir=str(job.scratch)
        )
        collate = collate_for(work)
        return torch.utils.data.DataLoader(
            dataset,
            batch_size=BATCH_SIZE,
            num_workers=WORKERS,
            collate_fn=lambda samples: collate([work(sample["bin"]) for sample in samples]),
        )

    return build


def _map_style():
    def build(job, work):
        paths = sorted(entry.path for entry in os.scandir(job.folder))

        def sample_at(index):
            with open(paths[index], "rb") as file:
                return work(file.read())

        return _sampled(sample_at, job, work)

    return build


def _memory():
    def build(job, work):
        payloads = data.payloads_in_memory(job.folder)
        return _batches(Generated(lambda: map(work, _my_share(payloads))), work)

    return build


def _discard(address, ranges):
    mine = threading.local()

    def fetch(key, start):
        if not hasattr(mine, "connection"):
            mine.connection, mine.buffer = http.client.HTTPConnection(address), bytearray(2**20)
        wanted = {"Range": f"bytes={start}-{start + CEILING_RANGE - 1}"}
        mine.connection.request("GET", f"/bucket/{key}", headers=wanted)
        response = mine.connection.getresponse()
        while response.readinto(mine.buffer):
            pass

    with ThreadPoolExecutor(CEILING_CONNECTIONS) as pool:
        list(pool.map(fetch, *zip(*ranges, strict=True)))


def _ceiling():
    """The tars' bytes, fetched unsigned in parallel and thrown away."""

    def build(job, work):
        sizes = {key: (job.folder / key.rpartition("/")[2]).stat().st_size for key in _keys(job)}
        ranges = [(key, start) for key, size in sizes.items() for start in range(0, size, CEILING_RANGE)]
        address = job.endpoint.removeprefix("http://")
        fetchers = [
            multiprocessing.Process(target=_discard, args=(address, ranges[worker::WORKERS]))
            for worker in range(WORKERS)
        ]
        for fetcher in fetchers:
            fetcher.start()
        for fetcher in fetchers:
            fetcher.join()
            if fetcher.exitcode:
                raise RuntimeError("A fetcher failed.")
        # It has no samples to show. The runner checks that the store sent every byte.
        yield [[*range(job.corpus.samples)] * job.entrant.copies]

    return build


LOADERS = {
    "shardscope": _shardscope,
    BEFORE: _shardscope,
    "litdata": _litdata,
    "mosaicml-streaming": _mosaic,
    "webdataset": _webdataset,
    "s3torchconnector": _s3torchconnector,
    "boto3+tarfile": _boto3_and_tarfile,
    "megatron-energon": _energon,
    "datasets": _datasets,
    "map-style": _map_style,
    "memory": _memory,
    "ceiling": _ceiling,
}

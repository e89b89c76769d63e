"""Each format gets all that tar has."""

import gc
import gzip
import itertools
import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardscope
from shardscope import ConfigurationError, DataLoader, StreamingDataset
from shardscope.testing import tar_bytes
from tests.formats.samples import (
    BLOCK,
    GOLDEN,
    LITDATA,
    ROWS,
    arrow_bytes,
    cut_small,
    flip,
    read,
    write_megatron,
)

URL = "s3://bucket/d/"
NAMES = ["jsonl", "jsonl.gz", "parquet", "npy", "mds", "mds-zstd", "litdata-framed", "litdata-arrow-zstd"]
NAMES += ["arrow", "documents", "files", "csv"]


def number_of(sample):
    if isinstance(sample, dict) and "txt" in sample:
        return int(sample["txt"])
    return int(sample["id"]) if isinstance(sample, dict) else int(sample[0]) // BLOCK


def write(folder, name):
    """Samples numbered from 0. Returns how many, and the options that read them."""
    options = {"transform": number_of}
    if name == "npy":
        options["sequence_length"] = BLOCK
    if (GOLDEN / name).exists():
        shutil.copytree(GOLDEN / name, folder)
        return len(LITDATA[name][0] if name in LITDATA else ROWS), options
    folder.mkdir()
    if name == "files":
        for number in range(len(ROWS)):
            (folder / f"{number:02}.txt").write_text(f"{number:20}")
            (folder / f"{number:02}.json").write_text(f"{number:20}")
        return len(ROWS), options | {"format": "files"}
    for first in range(0, len(ROWS), 20):
        path, rows = folder / f"{first:02}.{name}", ROWS[first : first + 20]
        if name == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=6)
        elif name == "arrow":
            path.write_bytes(arrow_bytes(pa.Table.from_pylist(rows), 3))
        elif name == "documents":
            write_megatron(
                path.with_suffix(""), [[[n * BLOCK] * (20 + n % 7)] for n in range(first, first + 20)]
            )
        elif name == "csv":
            path.write_text("id,text\n" + "".join(f'{row["id"]},"one\nand two"\n' for row in rows))
        elif name == "npy":
            np.save(path, np.arange(first * BLOCK, (first + 20) * BLOCK))
        else:
            text = "".join(json.dumps(row) + "\n" for row in rows).encode()
            path.write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    if "jsonl" in name or name == "csv":
        shardscope.index(folder, target_bytes=200)
    return len(ROWS), options


def batches(loader):
    return [batch.tolist() for batch in loader]


def flat(nested):
    return list(itertools.chain.from_iterable(nested))


@pytest.mark.parametrize("name", NAMES)
def test_shuffle_equal_steps_resume_faults_cache_and_telemetry(store, monkeypatch, tmp_path, name):
    cut_small(monkeypatch)
    count, options = write(folder := store.root / "bucket/d", name)
    everything = list(range(count))

    def loader(source=folder, workers=0, **more):
        dataset = StreamingDataset(source, shuffle=True, shuffle_bytes=8000, **options, **more)
        return DataLoader(dataset, batch_size=2, num_workers=workers)

    assert list(pickle.loads(pickle.dumps(StreamingDataset(folder, **options)))) == everything
    shuffled = loader()
    order, next_epoch = batches(shuffled), batches(shuffled)
    assert sorted(flat(order)) == sorted(flat(next_epoch)) == everything != flat(order) != flat(next_epoch)

    ranks = [batches(loader(rank=rank, world_size=3)) for rank in range(3)]
    assert [len(steps) for steps in ranks] == [count // 6] * 3
    assert sorted(flat(flat(ranks))) == everything

    stopped = loader()
    seen = batches(itertools.islice(stopped, 3))
    state = json.loads(json.dumps(stopped.state_dict()))
    same, wider = loader(), loader(workers=2)
    same.load_state_dict(state)
    wider.load_state_dict(state)
    assert seen + batches(same) == order
    assert sorted(flat(seen + batches(wider))) == everything

    shard = next(url for url in store.urls(URL) if not url.endswith(("index.json", "manifest")))
    store.script(shard, "reset", "throttle", "truncate", 500, after=10)
    before = shardscope.stats()
    assert batches(loader(URL, cache_dir=tmp_path / "cache")) == order
    during = shardscope.stats() - before
    assert (during.retries, during.samples) == (4, count)

    cached, before = loader(URL, cache_dir=tmp_path / "cache"), store.counts()
    assert batches(cached) == order
    assert (store.counts() - before).requests == 0


@pytest.mark.parametrize("name", ["mds-zstd", "litdata-whole-zstd", "litdata-framed"])
def test_a_format_with_its_own_index_reads_over_http_without_a_listing(store, name):
    count, options = write(store.root / "bucket/d", name)
    assert read(f"{store.endpoint}/bucket/d/", **options) == list(range(count))
    assert store.counts().lists == 0


@pytest.mark.parametrize(("name", "format"), [("parquet", "parquet"), ("mds", "mds"), ("litdata", "litdata")])
def test_a_folder_that_mixes_formats_asks_which(tmp_path, name, format):
    count, options = write(folder := tmp_path / "d", name)
    (folder / "a.tar").write_bytes(tar_bytes([{"__key__": "k", "txt": "a"}]))
    with pytest.raises(ConfigurationError, match=r"holds \w+ and \w+ files.*format="):
        read(folder)
    assert read(folder, format=format, **options) == list(range(count))
    assert [sample["txt"] for sample in read(folder, format="tar")] == [b"a"]


def test_a_metadata_file_does_not_make_loose_files_of_shards(tmp_path):
    count, options = write(tmp_path / "d", "mds")
    (tmp_path / "d/metadata.csv").write_text("file_name,rows\nshard.00000.mds,20\n")
    assert read(tmp_path / "d", **options) == list(range(count))


def test_someone_elses_index_json_is_passed_over(tmp_path):
    count, options = write(tmp_path / "d", "parquet")
    (tmp_path / "d/index.json").write_text('{"title": "notes"}')
    assert len(read(tmp_path / "d", **options)) == count


@pytest.mark.parametrize(("name", "shard"), [("mds", "shard.00000.mds"), ("litdata", "chunk-0-0.bin")])
def test_a_sample_with_damaged_sizes_costs_no_other(tmp_path, name, shard):
    count, options = write(folder := tmp_path / "d", name)
    flip(folder / shard, int(np.fromfile(folder / shard, "<u4", 7)[6]))  # a count, then the offsets
    with pytest.raises(shardscope.CorruptDataError, match="'number 5'"):
        read(folder, **options)
    assert read(folder, on_error="skip", **options) == [n for n in range(count) if n != 5]


@pytest.mark.parametrize("name", [*NAMES, "tar"])
def test_no_buffer_waits_for_the_garbage_collector(tmp_path, name):
    if name == "tar":  # large enough to be cut into pieces
        count, options = 60, {"transform": number_of, "shuffle_bytes": 4 << 20}
        samples = ({"__key__": str(n), "txt": str(n), "bin": bytes(50_000)} for n in range(count))
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.tar").write_bytes(tar_bytes(samples))
    else:
        count, options = write(tmp_path / name, name)
    dataset = StreamingDataset(tmp_path / name, shuffle=True, **options)
    gc.collect()
    gc.freeze()  # what the threads of earlier tests let go of meanwhile is not this dataset's
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        assert len(list(dataset)) == count
        gc.collect()
        assert not [each for each in gc.garbage if type(each) is memoryview]
    finally:
        gc.set_debug(0)
        gc.unfreeze()
        gc.garbage.clear()

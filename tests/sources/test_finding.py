"""What a folder, glob or prefix means, on disk and on S3."""

import struct

import numpy as np
import pytest

import shardscope
from shardscope.sources import splits
from shardscope.storage.base import ObjectInfo
from shardscope.testing import FaultStore
from tests.conftest import apply
from tests.sources.support import SUFFIXES, numbers, options_for, shard, web_server, write
from tests.support import wait_until


@pytest.fixture(scope="module")
def shared_store():
    with FaultStore() as store:
        yield store


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path, monkeypatch, shared_store):
    """Stores files by name, and gives the folder that holds them."""
    apply(monkeypatch, shared_store.env())
    root = f"{tmp_path}/" if request.param == "local" else f"s3://bucket/{tmp_path.name}/"

    def put(files):
        for name, data in files.items():
            if request.param == "s3":
                shared_store.put(root + name, data)
            elif name.endswith("/"):
                (tmp_path / name).mkdir(parents=True)
            else:
                write(tmp_path / name, data)
        return root

    return put


def test_brackets_and_braces_in_a_name_that_exists_are_no_pattern(place):
    folders = ["v[1]", "v1", "v2", "{v1,v2}"]
    files = {f"{name}/0.tar": shard("tar", [n]) for n, name in enumerate(folders)}
    root = place(files | {"a[1].tar": shard("tar", [8]), "a1.tar": shard("tar", [9])})
    for rest in ("", "/", "/*.tar", "/0.tar", "/[0-9].tar", "/{0..0}.tar"):
        assert numbers(f"{root}v[1]{rest}") == [0]
        assert numbers(f"{root}{{v1,v2}}{rest}") == [3]
    assert numbers(f"{root}v[12]/*.tar") == numbers(f"{root}v{{1,2}}/*.tar") == [1, 2]
    assert numbers(root.replace("s3://bucket", "s3://{bucket,bucket}") + "v1") == [1]
    assert numbers(f"{root}a[1].tar") == [8]


def megatron(prefix, tokens):
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQiqqq", 1, 8, 1, 2, len(tokens), 0, 0, 1)
    return {f"{prefix}.bin": np.array(tokens, "uint16").tobytes(), f"{prefix}.idx": index}


TOKENS = {"sequence_length": 1}


def test_a_megatron_prefix_means_its_own_tokens(place):
    cached = {"web/cache/GPTDataset_indices/x-document_index.npy": shard("npy", [9])}
    root = place(megatron("m/web", [1, 2]) | megatron("m/web2", [3]) | megatron("web", [4]) | cached)
    for name in ("m/web", "m/web.idx", "m/web.bin", "m/web.*"):
        assert numbers(root + name, **TOKENS) == [1, 2]
    for names in (["m/"], ["m/web", "m/web2"], ["m/web.bin", "m/web.idx", "m/web2"]):
        assert numbers([root + name for name in names], **TOKENS) == [1, 2, 3]
    assert numbers(root + "web", **TOKENS) == [4]
    assert numbers(root, **TOKENS) == [1, 2, 3, 4]


def test_a_megatron_prefix_works_over_http():
    files = megatron("/a", [1, 2]) | megatron("/b", [3])
    with web_server(lambda path: files.get(path.removesuffix("?sig=1"), 404)) as base:
        assert numbers([f"{base}/a?sig=1", f"{base}/b.idx?sig=1"], **TOKENS) == [1, 2, 3]


@pytest.mark.parametrize(
    ("kind", "marker", "data"),
    [
        ("Delta", f"_delta_log/{0:020}.json", "year=2024/city=a"),
        ("Delta", "_delta_log/_last_checkpoint", "Xk"),
        ("Iceberg", "metadata/00000-5f1c.metadata.json", "data/day=1"),
        ("Iceberg", "metadata/v3.metadata.json", "data"),
        ("Hudi", ".hoodie/hoodie.properties", "2024/01"),
        ("Hudi", "asia/.hoodie_partition_metadata", "asia"),
        ("Paimon", "schema/schema-0", "day=1/bucket-0"),
    ],
)
def test_a_table_is_refused_by_name_unless_its_files_are_named(kind, marker, data, place):
    live, plain = f"table/{data}/part-0.parquet", "export/data/day=1/part-0.parquet"
    root = place({f"table/{marker}": b"{}", live: shard("parquet", [1]), plain: shard("parquet", [2])})
    for name in ("", "table", "table/**/*.parquet", f"table/{data}/", f"table/{data}/part-*"):
        with pytest.raises(shardscope.ConfigurationError, match=f"{kind}.*live files"):
            numbers(root + name)
    assert numbers([root + live]) == [1]
    assert numbers(root + "export/data/day=1") == numbers(root + "*xport/**") == [2]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.jpg"], 'format="files"'),
        (["a.csv.gz"], "CSV.*Convert"),
        (["a.zip", "labels.csv"], "zip.*Unpack"),
        (["a.tfrecord-00000-of-00004"], "TFRecord"),
        (["a.zst"], r"\.zst.*format="),
        (["a.json"], 'JSON.*format="jsonl"'),
        (["1.jpg", "labels.csv"], "shardscope pack"),
    ],
)
def test_a_folder_of_another_kind_says_what_it_holds_and_what_to_do(names, message, tmp_path):
    for name in names:
        write(tmp_path / name, b"x")
    with pytest.raises(shardscope.NotFoundError, match=message):
        numbers(tmp_path)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_empty_folders_in_a_list_are_passed_over_and_a_mistyped_one_is_not(suffix, place):
    empty = {"bare/": b"", "done/_SUCCESS": b"", "done/.x.crc": b"x", "mds/index.json": b'{"shards": []}'}
    root = place({f"full/0.{suffix}": shard(suffix, [1, 2]), "sheets/a.csv": b"x", **empty})
    sources = [root + name for name in ("bare", "done/", "full", f"done/*.{suffix}", "done/*", "mds")]
    assert numbers(sources, **options_for(suffix)) == [1, 2]
    for wrong in ("ful1", "ful1/*.tar", "full/*.tra", "sheets"):
        with pytest.raises(shardscope.NotFoundError):
            numbers([*sources, root + wrong], **options_for(suffix))
    with pytest.raises(shardscope.NotFoundError, match="empty"):
        numbers(sources[:2])


@pytest.mark.parametrize(
    ("sources", "names", "expected"),
    [
        (["/d/"], ["train-0.tar", "val-0.tar"], "train, validation"),
        (["/d/"], ["c4_train_0.bin", "c4_dev.bin"], "dev, train"),
        (["/d/"], ["Train2017/0.tar", "TEST2017/0.tar"], "test, train"),
        (["/d/"], ["split=train/a.parquet", "split=eval/a.parquet"], "eval, train"),
        (["/d/"], ["myTrainSet.jsonl", "x.valid.jsonl.gz"], "train, validation"),
        (["/d/"], ["train/0.tar", "train/validation-0.tar"], "train, validation"),
        (["/d/train/x/", "/d/test/x/"], ["train/x/0.tar", "test/x/0.tar"], "test, train"),
        (["/d/"], ["train-0.tar", "latest.tar", "contest.tar", "interval.tar", "devices.tar"], None),
        (["/d/test/"], ["test/train-0.tar", "test/extra.tar"], None),
        (["/d/"], ["val-0.tar", "validation-1.tar"], None),
        (["/d/"], ["train_test_split-0.tar", "train_test_split-1.tar"], None),
        (["/d/a/dev/x/y/", "/d/b/test/x/y/"], ["a/dev/x/y/0.tar", "b/test/x/y/0.tar"], None),
    ],
)
def test_split_names_are_told_from_innocent_ones(sources, names, expected):
    found = splits.several_in(sources, [ObjectInfo(f"/d/{name}") for name in names])
    assert (", ".join(found) or None) == expected


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_several_splits_in_one_dataset_give_a_warning(suffix, tmp_path, caplog):
    for name in ("train", "val"):
        write(tmp_path / f"{name}.{suffix}", shard(suffix, [1]))
    if suffix == "tar":
        shardscope.index(tmp_path)
        wait_until(lambda: "Several splits" in caplog.text)
        caplog.clear()
    numbers(tmp_path, **options_for(suffix))
    wait_until(lambda: "Several splits" in caplog.text and "train, validation" in caplog.text)

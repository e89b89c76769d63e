import json
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import webdataset

import shardscope
from shardscope import ConfigurationError, CorruptDataError, CredentialsError, ShardWriter
from tests.formats.samples import assert_same, picture, read
from tests.support import service, tool, wait_until
from tests.support.cli import run_cli

URL = "s3://bucket/out/"


def write(url, count, **options):
    with ShardWriter(url, **options) as writer:
        for number in range(count):
            writer.write({"cls": number})
    return writer


def labels(url):
    return [sample["cls"] for sample in read(url, decode=True)]


def test_values_come_back_as_they_were_written(tmp_path):
    sample = {
        "__key__": "é/v1.0/" + "long" * 50,
        "png": picture(1),
        "cls": 7,
        "txt": "naïve",
        "meta.json.gz": {"a": [1]},
        "npy": np.arange(3),
        "npz": {"x": np.ones(2)},
        "bin": b"",
    }
    with ShardWriter(tmp_path) as writer:
        writer.write(sample)
        writer.write({"png": np.asarray(picture(2)), "cls": torch.tensor(3), "npy": torch.arange(2)})
    first, second = read(tmp_path, decode=True)
    assert_same(first, sample | {"__url__": writer.shards[0]})
    assert_same([second["png"], second["cls"], second["npy"]], [picture(2), 3, np.arange(2)])


def test_webdataset_gnu_tar_and_bsd_tar_read_what_we_write(tmp_path):
    shards = write(tmp_path, 10, shard_samples=4).shards
    theirs = webdataset.WebDataset(shards, shardshuffle=False).decode()
    assert [sample["cls"] for sample in theirs] == list(range(10))
    for program in ("tar", "bsdtar"):
        shown = subprocess.run([tool(program), "-xOf", shards[1]], capture_output=True, check=True)
        assert (shown.stdout, shown.stderr) == (b"4567", b"")


@pytest.mark.parametrize("on_s3", [False, True])
def test_the_manifest_is_the_one_that_indexing_makes(store, tmp_path, on_s3):
    url, seen = URL if on_s3 else tmp_path / "out", []
    with ShardWriter(url, shard_bytes="10MiB", progress=lambda *done: seen.append(done)) as writer:
        for number in range(12):
            writer.write({"bin": random.Random(number).randbytes(1 << 20)})
    stored, fresh = shardscope.index(url), shardscope.index(url, out=tmp_path / "fresh")
    assert (stored.shards, stored.microshards, stored.shards_read, stored.id) == (2, 3, 0, fresh.id)
    assert [samples for samples, _ in seen] == [9, 12] and seen[0][1] <= 10 << 20


def test_uploads_ride_out_faults(store):
    store.script(URL + "shard-000001.tar", "reset", 503, method="PUT")
    write(URL, 10, shard_samples=4)
    assert labels(URL) == list(range(10)) and store.counts().resets == 1


def test_a_dataset_is_replaced_only_when_asked_and_leaves_no_old_shards(store):
    write(URL, 10, shard_samples=2)
    with pytest.raises(ConfigurationError, match="overwrite=True"):
        write(URL, 3)
    with pytest.raises(ConfigurationError, match="No samples"):
        write(URL, 0, overwrite=True)
    assert labels(URL) == list(range(10))
    write(URL, 3, overwrite=True)
    assert labels(URL) == [0, 1, 2]
    assert store.urls(URL) == [URL + "_shardscope.manifest", URL + "shard-000000.tar"]


def test_other_peoples_shards_are_never_replaced(tmp_path):
    (tmp_path / "mine.tar").write_bytes(b"precious")
    with pytest.raises(ConfigurationError, match=r"other data, such as .*mine\.tar"):
        write(tmp_path, 1, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.tar"]


@pytest.mark.parametrize("replacing", [False, True])
def test_a_failed_upload_leaves_no_dataset_and_a_rerun_mends_it(store, replacing):
    if replacing:
        write(URL, 20, shard_samples=2)
    store.script(URL + "shard-000001.tar", *[403] * 20, method="PUT")
    with pytest.raises(CredentialsError):
        write(URL, 10, shard_samples=2, overwrite=replacing)
    for source in (URL, URL + "shard-*.tar"):
        with pytest.raises(CorruptDataError, match="interrupted"):
            read(source)
    write(URL, 3)
    assert labels(URL) == [0, 1, 2] and len(store.urls(URL)) == 2


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        *(
            ({"__key__": key, "txt": ""}, "cannot be a __key__")
            for key in ("a.b", "../a", "/a", "", 1, "__m__")
        ),
        ({"__key__": "first", "txt": ""}, "is taken"),
        ({"__key__": "a"}, "no fields"),
        ({"txt": "", "TXT": ""}, "the field 'TXT'"),
        ({"a/b": ""}, "the field 'a/b'"),
        ({"txt": "", "label": 3}, "Field 'label' .* int"),
        ({"cls": 1.5}, "Field 'cls'"),
        ({"jpg": "photo.jpg"}, "pass the file's bytes"),
        ({"npy": np.array([{}])}, "Field 'npy'"),
        (b"bytes", "dict of fields"),
    ],
)
def test_a_sample_that_would_not_read_back_is_refused_and_the_rest_are_kept(tmp_path, sample, message):
    with ShardWriter(tmp_path) as writer:
        writer.write({"__key__": "first", "cls": 0})
        with pytest.raises(ConfigurationError, match=message):
            writer.write(sample)
        writer.write({"cls": 1})
    assert labels(tmp_path) == [0, 1]
    with pytest.raises(ConfigurationError, match="is closed"):
        writer.write({"cls": 2})


@pytest.fixture
def pack(tmp_path):
    """Packs files that each hold their own name."""

    def pack(names, *flags, status=0):
        for name in names:
            (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "in" / name).write_text(name)
        finished = run_cli("pack", tmp_path / "in", URL, *flags)
        assert finished.status == status
        return finished.stdout + finished.stderr

    return pack


def fields_by_key():
    return {sample["__key__"]: sorted(sample.keys() - {"__key__", "__url__"}) for sample in read(URL)}


def test_pack_makes_labels_of_class_folders_and_mixes_them(store, pack):
    names = [f"{kind}/{kind}.{n}.JPG" for kind in ("cat", "dog") for n in range(10)]
    printed = pack([*names, "README.md", "cat/.DS_Store", "dog/Thumbs.db"])
    assert "20 samples in 1 shards" in printed and "Left out 1 files" in printed and "README.md" in printed
    assert json.loads(store.get(URL + "_classes.json")) == ["cat", "dog"]
    found = [(sample["jpg"].decode(), int(sample["cls"])) for sample in read(URL)]
    assert sorted(found) == [(name, name.startswith("dog")) for name in names] != found


def test_pack_joins_files_that_share_a_name(store, pack):
    pack(["1.jpg", "1.seg.png", "1.txt.gz", "2.left.png", "2.right.png"])
    assert fields_by_key() == {"1": ["jpg", "seg.png", "txt.gz"], "2_left": ["png"], "2_right": ["png"]}
    assert "--overwrite" in pack([], "--first-dot", status=2)
    assert json.loads(pack([], "--first-dot", "--overwrite", "--json"))["samples"] == 2
    assert fields_by_key()["2"] == ["left.png", "right.png"]


def test_pack_writes_nothing_for_a_folder_that_it_cannot_pack(store, pack):
    assert "not a local folder" in pack([], status=3)
    assert "no files to pack" in pack(["LICENSE"], status=3)
    assert "clashes" in pack(["a.b.txt", "a_b.txt"], status=2)
    assert store.urls() == []


def test_a_killed_pack_leaves_nothing_that_reads_as_a_dataset(store, pack, tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(6):
        (tmp_path / f"in/{number}.txt").write_text("text")
    store.script(URL + "shard-000002.tar", *["hang"] * 20, method="PUT")
    command = [sys.executable, "-m", "shardscope", "pack", tmp_path / "in", URL, "--shard-bytes", "1"]
    with service(command) as process:
        wait_until(lambda: store.counts().stalls)
        process.kill()
    for attempt in (read, shardscope.index):
        with pytest.raises(CorruptDataError, match="writer"):
            attempt(URL)
    pack([])
    assert len(read(URL)) == 6 and len(store.urls()) == 2

"""Links, sparse files, members without an extension, and samples whose members lie apart."""

import dataclasses
import gzip
import random
import subprocess
import tarfile
import tracemalloc

import pytest

import shardscope
from shardscope import CorruptDataError, ReadAhead, StreamingDataset
from shardscope.plan.manifest import MANIFEST_NAME, Manifest
from tests.formats.test_tar import archive
from tests.support import tool

# So that no shard comes in one chunk.
IN_PARTS = {"read_ahead": ReadAhead(range_bytes=16_000)}
ways = pytest.mark.parametrize("way", ["plain", "compressed", "plain, indexed", "compressed, indexed"])


def stored(folder, data, way):
    (folder / "a.tar").write_bytes(gzip.compress(data, 1) if "compressed" in way else data)
    if "indexed" in way:
        shardscope.index(folder, target_bytes=20_000)
    return folder


def fields(dataset):
    return {each.pop("__key__"): {k: v for k, v in each.items() if k != "__url__"} for each in dataset}


def hard(target):
    return tarfile.LNKTYPE, target


def soft(target):
    return tarfile.SYMTYPE, target


@ways
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_links_give_the_data_that_they_lead_to(tmp_path, way, format):
    images, long = [random.Random(n).randbytes(3000) for n in range(40)], "d/" + "n" * 120
    members = [("./d/00.cls", b"0"), ("./d/00.jpg", images[0]), (f"{long}.jpg", b"long")]
    for n in range(1, 40):
        members += [(f"d/{n:02}.cls", hard("./d/00.cls")), (f"d/{n:02}.jpg", images[n])]
    members += [("e/back.jpg", soft("../d/07.jpg")), ("e/on.jpg", soft("last.jpg"))]
    members += [("e/twice.jpg", soft("back.jpg")), ("e/far.jpg", hard(f"{long}.jpg")), ("e/last.jpg", b"z")]
    expected = {f"d/{n:02}": {"cls": b"0", "jpg": images[n]} for n in range(40)}
    lone = {long: b"long", "e/back": images[7], "e/on": b"z", "e/twice": images[7], "e/far": b"long"}
    expected |= {key: {"jpg": data} for key, data in (lone | {"e/last": b"z"}).items()}
    stored(tmp_path, archive(members, format), way)
    assert fields(StreamingDataset(tmp_path, shuffle=True, **IN_PARTS)) == expected

    def loader():
        return shardscope.DataLoader(StreamingDataset(tmp_path, shuffle_bytes=5000), batch_size=None)

    first, second = loader(), loader()
    begun = [each for _, each in zip(range(30), first, strict=False)]
    second.load_state_dict(first.state_dict())
    assert fields([*begun, *second]) == expected


def test_a_link_follows_the_latest_member_of_its_name(tmp_path):
    members = [("a.x", b"1"), ("b.x", hard("a.x")), ("a.x", b"2"), ("c.x", hard("a.x"))]
    dataset = StreamingDataset(stored(tmp_path, archive(members), "plain"))
    assert [each["x"] for each in dataset] == [b"1", b"1", b"2", b"2"]


@pytest.mark.parametrize("target", ["/data/a.x", "../a.x", "b.x"])
def test_a_link_that_leads_nowhere_is_an_error(tmp_path, target):
    stored(tmp_path, archive([("a.x", b"1"), ("b.x", soft(target))]), "plain")
    for read in (shardscope.index, lambda folder: list(StreamingDataset(folder))):
        with pytest.raises(CorruptDataError, match=r"'b\.x' is a link.*--dereference"):
            read(tmp_path)


def test_a_manifest_that_did_not_count_links_gives_what_it_counted(tmp_path):
    members = [("a.x", b"1"), ("b.x", hard("a.x")), ("c", b"2"), ("d.x", hard("a.x")), ("d.y", b"3")]
    members += [("d.z", hard("d.y")), ("e.x", b"4")]
    # Folders in their place give the bounds and counts that such a manifest has.
    folders = [(n, (tarfile.DIRTYPE, "") if isinstance(d, tuple) else d) for n, d in members]
    stored(tmp_path, archive([(".c" if n == "c" else n, d) for n, d in folders]), "indexed")
    [(shard, parts)] = Manifest.loads((tmp_path / MANIFEST_NAME).read_bytes(), "").entries()
    stored(tmp_path, archive(members), "plain")
    entry = dataclasses.replace(shard, version=None), [each._replace(sha256="") for each in parts]
    (tmp_path / MANIFEST_NAME).write_bytes(Manifest("tar", [entry]).dumps())
    expected = {"a": {"x": b"1"}, "d": {"x": b"1", "y": b"3", "z": b"3"}, "e": {"x": b"4"}}
    assert fields(StreamingDataset(tmp_path)) == expected


@ways
@pytest.mark.parametrize("options", ["gnu", "pax 0.0", "pax 0.1", "pax 1.0"])
def test_sparse_members_are_read_with_their_holes(tmp_path, way, options):
    block = random.Random(0).randbytes(512)
    files = {"a": (block + bytes(4096)) * 70, "b": bytes(9000) + b"end", "c": bytes(9000), "d": b"dense"}
    for key, data in files.items():
        with open(tmp_path / f"{key}.bin", "wb") as file:
            file.truncate(len(data) + (1 << 16))  # tar looks for holes only where the disk has one
            file.write(data)
    format, *version = options.split()
    command = [tool("tar"), f"--format={format}", *(f"--sparse-version={each}" for each in version)]
    command += ["--sparse", "--hole-detection=raw", "-cf", "-", *(f"{key}.bin" for key in files)]
    data = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout
    assert len(data) < 100_000
    (folder := tmp_path / "data").mkdir()
    expected = {key: {"bin": data + bytes(1 << 16)} for key, data in files.items()}
    assert fields(StreamingDataset(stored(folder, data, way), **IN_PARTS)) == expected
    assert list(fields(StreamingDataset(folder, max_sample_bytes=100_000, on_error="skip"))) == list("bcd")


@ways
def test_a_member_without_an_extension_is_read_only_if_asked_for(tmp_path, way):
    stored(
        tmp_path, archive([("README", b"hi"), ("a.x", b"1"), ("b", b"2"), ("b.x", b"3"), ("C", b"4")]), way
    )
    with pytest.raises(CorruptDataError, match=r"'b' has no extension.*fields="):
        list(StreamingDataset(tmp_path))
    expected = {"a": {"x": b"1"}, "b": {"": b"2", "x": b"3"}, "C": {"": b"4"}}
    assert fields(StreamingDataset(tmp_path, fields=["x", ""])) == expected


@pytest.mark.parametrize("way", ["plain", "compressed"])
@pytest.mark.parametrize("order", ["by field", "by folder", "at random"])
def test_no_half_sample_comes_before_the_error(tmp_path, way, order):
    folders = ("images/", "captions/") if order == "by folder" else ("", "")
    members = [(f"{folders[0]}{n}.jpg", random.Random(n).randbytes(30_000)) for n in range(50)]
    members += [(f"{folders[1]}{n}.txt", b"a") for n in range(50)]
    if order == "at random":
        random.Random(1).shuffle(members)
    stored(tmp_path, archive(members), way)
    with pytest.raises(CorruptDataError, match="lie apart"):
        next(iter(StreamingDataset(tmp_path, **IN_PARTS)))
    with pytest.raises(CorruptDataError, match="lie apart"):
        shardscope.index(tmp_path)


@ways
def test_samples_that_really_have_one_field_are_read(tmp_path, way):
    members = [(f"{name}/{n}.{field}", bytes(900)) for name, field in ("aj", "bp") for n in range(40)]
    assert len(list(StreamingDataset(stored(tmp_path, archive(members), way), **IN_PARTS))) == 80


def test_tars_of_one_field_that_no_listing_describes_are_fetched_once(store):
    data = archive([(f"{n}.jpg", bytes(3000)) for n in range(100)])
    for name in "abc":
        store.put(f"s3://bucket/{name}.tar", data)
    assert len(list(StreamingDataset([f"{store.endpoint}/bucket/{name}.tar" for name in "abc"]))) == 300
    assert 3 * len(data) <= store.counts().bytes_sent < 3.05 * len(data)


def test_a_plain_tar_of_one_field_is_fetched_about_once(tmp_path):
    data = archive([(f"{n}.jpg", bytes(3000)) for n in range(1000)])
    before = shardscope.stats()
    assert len(list(StreamingDataset(stored(tmp_path, data, "plain")))) == 1000
    assert len(data) <= (shardscope.stats() - before).bytes_read < 1.05 * len(data)


@pytest.mark.parametrize(("size", "count", "limit"), [(900_000, 60, 1_000_000), (100, 60, 1000)])
def test_the_limit_is_on_a_whole_sample(tmp_path, size, count, limit):
    members = [(f"{key}.f{n}", bytes(size if key == 1 else 1)) for key in range(5) for n in range(count)]
    stored(tmp_path, archive(members), "compressed")
    with pytest.raises(CorruptDataError, match=f"'1'.*max_sample_bytes={limit}"):
        list(StreamingDataset(tmp_path, max_sample_bytes=limit))
    tracemalloc.start()
    try:
        assert list(fields(StreamingDataset(tmp_path, max_sample_bytes=limit, on_error="skip"))) == list(
            "0234"
        )
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()

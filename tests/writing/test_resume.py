"""A write that is killed at any point ends, on any ranks, with the shards of one that was not."""

import dataclasses
import functools
import itertools
import os
import random

import pytest

from shardscope import ConfigurationError, CorruptDataError, StreamingDataset, TransformError, WriteResult
from tests.formats.samples import read
from tests.support.shards import number_of, write_shards
from tests.writing.jobs import files_in, run_job, shards_in
from tests.writing.test_write import tokenize, write_texts

STRIDE = int(os.environ.get("KILL_STRIDE", "17"))  # 1 kills before every change


def with_a_draw(row):
    return row | {"text": row["text"] + str(random.random())}


PIPELINES = {
    "tar": lambda d: d.flat_map(lambda row: [{"txt": with_a_draw(row)["text"]}] * (row["id"] % 3)),
    "parquet": lambda d: d.map_batches(tokenize, 7).pack(16),
    "tokens": lambda d: d.filter(lambda row: row["id"] % 5).map(with_a_draw).map_batches(tokenize, 7),
}


@pytest.mark.parametrize(("format", "shuffle"), [("tar", False), ("parquet", False), ("tokens", True)])
def test_a_killed_job_keeps_its_shards_and_ends_with_the_same_bytes(tmp_path, format, shuffle):
    source = write_texts(tmp_path / "in", 120)

    options = {"resume": True, "multiprocessing_context": "fork"}

    def job(out, workers):
        dataset = PIPELINES[format](StreamingDataset(source, partitions=6))
        return lambda: dataset.write(out, format, shuffle, shard_samples=12, num_workers=workers, **options)

    (whole,) = run_job(job(tmp_path / "whole", 0))
    layouts = itertools.cycle([(2, 1), (1, 2), (3, 0)])
    for point in itertools.count(1, STRIDE):
        out, (ranks, workers) = tmp_path / str(point), next(layouts)
        if run_job(job(out, workers), ranks, killed_at=point):
            break
        if shards_in(out) and b"unfinished" in (out / "_shardscope.manifest").read_bytes():
            with pytest.raises(CorruptDataError, match="interrupted"):
                read(out)
        records = (each.read_text() for each in out.glob("_shardscope.writing/*/shards/*/*.json"))
        recorded = "".join(records)
        finished = {each: each.stat().st_ino for each in out.glob("shard-*") if each.name in recorded}
        ranks, workers = next(layouts)
        results = run_job(job(out, workers), ranks)
        assert results == [WriteResult(f"{out}/", whole.samples, whole.shards, whole.bytes)] * ranks
        assert shards_in(out) == shards_in(tmp_path / "whole")
        assert files_in(out).keys() == files_in(tmp_path / "whole").keys()
        assert finished == {each: each.stat().st_ino for each in finished}
    assert point > 17


@pytest.fixture
def interrupted(tmp_path):
    """Gives the dataset, of whose samples the first 20 are stored."""
    dataset = StreamingDataset(write_shards(tmp_path / "in", [40]))
    with pytest.raises(TransformError):
        failing = dataset.map(lambda sample: sample if number_of(sample) < 35 else 1 / 0)
        failing.write(tmp_path / "out", shard_samples=10, num_workers=0)
    return dataset


def test_shards_of_other_code_are_kept_only_when_asked(interrupted, tmp_path):
    seen = []
    mended = interrupted.map(lambda sample: seen.append(number_of(sample)) or sample)
    with pytest.raises(ConfigurationError, match="other code"):
        mended.write(tmp_path / "out", shard_samples=10, num_workers=0)
    mended.write(tmp_path / "out", shard_samples=10, num_workers=0, resume=True)
    assert list(map(number_of, read(tmp_path / "out"))) == list(range(40)) and min(seen) >= 20
    with pytest.raises(ConfigurationError, match="holds a dataset already"):
        mended.write(tmp_path / "out", shard_samples=10, num_workers=0)


def test_a_part_of_another_write_is_replaced_only_when_asked(interrupted, tmp_path):
    with pytest.raises(ConfigurationError, match="format was 'tar' and is now 'parquet'"):
        interrupted.write(tmp_path / "out", "parquet", shard_samples=10, num_workers=0)
    interrupted.write(tmp_path / "out", "parquet", num_workers=0, overwrite=True)
    assert sorted(files_in(tmp_path / "out")) == ["_shardscope.manifest", "shard-000000-000000.parquet"]


def test_an_unfinished_dataset_is_refused_from_the_folder_above_too(interrupted, tmp_path):
    for source in (tmp_path, tmp_path / "*/*.tar"):
        with pytest.raises(CorruptDataError, match="interrupted"):
            read(source)


def test_a_finished_shard_that_is_gone_is_noticed(interrupted, tmp_path):
    (tmp_path / "out/shard-000000-000000.tar").write_bytes(b"")
    with pytest.raises(CorruptDataError, match="resume=False"):
        interrupted.write(tmp_path / "out", shard_samples=10, resume=True)
    assert interrupted.write(tmp_path / "out", shard_samples=10, num_workers=0, resume=False).samples == 40


def test_one_rank_s_error_or_other_plan_stops_all(tmp_path):
    dataset = StreamingDataset(write_shards(tmp_path / "in", [10, 10]))
    failing = dataset.map(lambda sample: sample if os.environ["RANK"] == "0" else 1 / 0)
    errors = run_job(lambda: failing.write(tmp_path / "a", num_workers=0), 2)
    assert [type(each) for each in errors] == [TransformError] * 2 and "Rank 1 has failed" in str(errors[0])
    errors = run_job(lambda: dataset.write(tmp_path / "b", shard_bytes=1 + int(os.environ["RANK"])), 2)
    assert ["shard_bytes was 1 and is now 2" in str(each) for each in errors] == [True] * 2


def test_ranks_meet_for_each_write_though_their_hosts_count_restarts_differently(tmp_path):
    dataset = StreamingDataset(write_shards(tmp_path / "in", [10, 10]))

    def job():
        os.environ["TORCHELASTIC_RESTART_COUNT"] = os.environ["RANK"]
        return [dataset.write(tmp_path / name).samples for name in "ab"]

    assert run_job(job, 3) == [[len(list(dataset))] * 2] * 3


def test_ranks_that_cannot_talk_are_refused(tmp_path):
    with pytest.raises(ConfigurationError, match="no way to talk"):
        StreamingDataset(write_shards(tmp_path / "in", [4]), rank=1, world_size=2).write(tmp_path / "out")


OFFSET = 0


def shifted(sample, by=0):
    return {"cls": number_of(sample) + by + OFFSET}


@dataclasses.dataclass
class Shift:
    by: int

    def __call__(self, sample):
        return shifted(sample, self.by)


@pytest.mark.parametrize(
    "function",
    [
        lambda by, _: functools.partial(shifted, by=by),
        lambda by, _: lambda sample: shifted(sample, by),
        lambda by, _: lambda sample, by=by: shifted(sample, by),
        lambda by, _: Shift(by),
        lambda by, patch: patch.setitem(globals(), "OFFSET", by) or (lambda sample: shifted(sample)),
    ],
)
def test_shards_made_with_another_value_are_not_kept(tmp_path, monkeypatch, function):
    def write(by, failing):
        checked = StreamingDataset(source).map(lambda each: 1 / 0 if number_of(each) in failing else each)
        checked.map(function(by, monkeypatch)).write(tmp_path / "out", shard_samples=10, num_workers=0)

    source = write_shards(tmp_path / "in", [40])
    with pytest.raises(TransformError):
        write(100, [35])
    with pytest.raises(ConfigurationError, match="other values"):
        write(200, [])
    write(100, [])
    assert [int(each["cls"]) for each in read(tmp_path / "out")] == list(range(100, 140))


@pytest.mark.parametrize(("format", "workers"), [("tar", 0), ("parquet", 0), ("tokens", 1)])
def test_shards_made_with_another_vocabulary_are_kept_only_when_asked(tmp_path, format, workers):
    def write(first, bad=None, **options):
        vocabulary = {number: first + number for number in range(50) if number != bad}

        def encode(sample):
            token = vocabulary[number_of(sample)]
            return {"cls": token} if format == "tar" else {"input_ids": [token, random.randrange(9)]}

        dataset = StreamingDataset(source, shuffle=True).map(encode)
        return dataset.write(tmp_path / "out", format, shard_samples=10, num_workers=workers, **options)

    source = write_shards(tmp_path / "in", [50])
    last = number_of(list(StreamingDataset(source, shuffle=True))[-1])
    for first, options in ((100, {}), (200, {"resume": True})):
        with pytest.raises(TransformError):
            write(100, last, overwrite=True)
        with pytest.raises(ConfigurationError, match="now give other outputs"):
            write(200)
        assert write(first, **options).samples == 50


def test_shards_that_are_read_through_links_are_not_overwritten(tmp_path):
    StreamingDataset(write_shards(tmp_path / "in", [4])).write(tmp_path / "out", num_workers=0)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/0.tar").symlink_to(*(tmp_path / "out").glob("*.tar"))
    some = StreamingDataset(tmp_path / "links").exclude(["00001"])
    with pytest.raises(ConfigurationError, match="is read from"):
        some.write(tmp_path / "out", num_workers=0, overwrite=True)
    assert list(map(number_of, read(tmp_path / "out"))) == [0, 1, 2, 3]

"""What each stage does, and how it fails."""

import io
import random

import pytest
import torch
from PIL import Image
from prometheus_client import CollectorRegistry

import shardscope
from shardscope import ConfigurationError, CorruptDataError, DataLoader, StreamingDataset, TransformError, mix
from shardscope.testing import tar_bytes
from tests.pipeline.support import flat, loader_of, take, write_numbers

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def folder(tmp_path):
    return write_numbers(tmp_path / "numbers", [20, 20])


def picky(number):
    return 1 // (number != 25) * number


FAILING = {
    "map": lambda dataset: dataset.map(picky),
    "filter": lambda dataset: dataset.filter(lambda n: picky(n) >= 0, name="picky"),
    "flat_map": lambda dataset: dataset.flat_map(lambda n: (picky(n) for _ in "x"), name="picky"),
    "map_batches": lambda dataset: dataset.map_batches(lambda ns: [*map(picky, ns)], 8, name="picky"),
    "after a filter": lambda dataset: dataset.filter(lambda n: True).map(picky),
    "after a mix": lambda dataset: mix({dataset: 1}, 3).map(picky),
}


@pytest.mark.parametrize("stage", FAILING)
def test_an_error_names_stage_sample_and_shard_and_skip_loses_only_that_sample(folder, stage):
    with pytest.raises(
        TransformError, match=r"'line 6' of .*001\.jsonl failed in the stage 'picky': ZeroDiv"
    ):
        list(FAILING[stage](StreamingDataset(folder)))
    before = shardscope.stats()
    skipping = FAILING[stage](StreamingDataset(folder, on_error="skip"))
    assert sorted(flat(loader_of(skipping))) == [n for n in range(40) if n != 25]
    assert (shardscope.stats() - before).samples_skipped == 1


def test_skip_does_not_hide_a_stage_that_fails_on_everything(tmp_path):
    dataset = StreamingDataset(write_numbers(tmp_path, [80, 80]), on_error="skip")
    for broken in (dataset.map(lambda n: n["text"]), dataset.filter(lambda n: n["text"])):
        with pytest.raises(CorruptDataError, match="Nearly all"):
            list(broken)


def test_a_stage_leaves_the_old_dataset_as_it_was(folder):
    dataset = StreamingDataset(folder)
    staged = dataset.filter(lambda n: n < 3).map(str).map(str)
    assert (list(staged), list(dataset)) == (["0", "1", "2"], list(range(40)))
    assert repr(staged).endswith("40 samples, 110 bytes, indexed > filter > str > str 2>")


def test_map_batches_gets_lists_of_its_size_whatever_the_batch_size(folder):
    dataset = StreamingDataset(folder).map_batches(lambda ns: [len(ns)] * len(ns), 16)
    assert flat(loader_of(dataset, 3)) == list(dataset) == [16] * 32 + [8] * 8


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda d: d.map(3), "takes a function"),
        (lambda d: d.map_batches(list, 0), "size"),
        (lambda d: d.map_batches(lambda ns: ns[1:]), "40 samples and returned 39 results"),
        (lambda d: d.map_batches(lambda ns: {"ids": ns[1:]}), "column 'ids' has 39 values"),
        (lambda d: d.flat_map(lambda n: {"n": n}), "returned a dict"),
        (lambda d: d.flat_map(lambda n: None), "returned a NoneType"),
        (lambda d: d.map(str).pack(8), "Tokenize it first"),
        (lambda d: d.pack(8, keep=["mask"]), "its fill"),
        (lambda d: d.bucket(int, 99).map(list), "comes last"),
        (lambda d: DataLoader(d.bucket(int, 99), 2), "Leave out batch_size"),
    ],
)
def test_mistakes_are_named_even_under_skip(folder, build, message):
    with pytest.raises(ConfigurationError, match=message):
        list(build(StreamingDataset(folder, on_error="skip")))


def test_a_filter_before_decode_never_decodes_what_it_drops(tmp_path):
    picture = io.BytesIO()
    Image.new("RGB", (3, 2)).save(picture, "PNG")
    samples = [
        {"__key__": "good", "png": picture.getvalue(), "cls": b"1"},
        {"__key__": "bad", "png": b"?", "cls": b"0"},
    ]
    (tmp_path / "0.tar").write_bytes(tar_bytes(samples))
    dataset = StreamingDataset(tmp_path)
    (sample,) = dataset.filter(lambda sample: sample["cls"] == b"1").decode()
    assert (sample["png"].size, sample["cls"]) == ((3, 2), 1)
    with pytest.raises(CorruptDataError, match=r"'bad' of .*0\.tar failed in the stage 'decode'"):
        list(dataset.decode())


def test_a_random_filter_is_the_same_in_any_process_and_new_each_epoch(folder):
    dataset = StreamingDataset(folder, block_bytes=2000).filter(lambda _: random.random() < 0.5)
    loader = loader_of(dataset, 4)
    first, second = flat(loader), flat(loader)
    dataset.set_epoch(0)
    assert second != first == flat(loader_of(dataset, 4, workers=1))


def test_each_stage_has_its_time_and_items_in_the_metrics(folder):
    shardscope.observe(registry=(registry := CollectorRegistry()))
    dataset = StreamingDataset(folder, name="counted").filter(lambda n: n % 4 == 0, name="fourth")
    list(loader_of(dataset.map(lambda n: [n] * 3, name="tokens").pack(7), 2, workers=1))
    shardscope.stats()
    rows = [
        row
        for metric in registry.collect()
        for row in metric.samples
        if row.labels.get("dataset") == "counted"
    ]

    def total(metric, **labels):
        return sum(
            r.value
            for r in rows
            if r.name == f"shardscope_{metric}_total" and labels.items() <= r.labels.items()
        )

    items = {
        n: [total("pipeline_items", name=n, direction=way) for way in ("in", "out")]
        for n in ("fourth", "tokens", "pack")
    }
    assert items == {"fourth": [40, 10], "tokens": [10, 10], "pack": [10, 5]}
    assert all(total("pipeline_seconds", name=name) > 0 for name in items)
    assert [total("packed_tokens", kind=kind) for kind in ("real", "padding")] == [30, 5]
    assert total("documents_cut") == 3


class Wrapper(torch.utils.data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        yield from self.dataset


class HelpedWrapper(Wrapper):
    def __iter__(self):
        return (lambda samples: filter(None, samples))(self.dataset)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_wrapper_is_refused_only_where_it_may_put_ranks_out_of_step(folder, workers):
    def rows(dataset, wrap=Wrapper):
        return sum(take(DataLoader(wrap(dataset), 2, num_workers=workers, collate_fn=len), 3))

    def shared(**options):
        return StreamingDataset(folder, rank=0, world_size=2, **options)

    for wrap in Wrapper, lambda each: Wrapper(each + shared()), lambda each: HelpedWrapper(each) + shared():
        with pytest.raises(ConfigurationError, match=r"Wrapper iterates over .* unequal steps"):
            rows(shared(), wrap)
    assert rows(shared(), lambda each: each + shared() + Wrapper([1, 2])) == 6
    harmless = StreamingDataset(folder), shared(uneven="pad"), shared(uneven="keep"), shared().repeat()
    assert [*map(rows, harmless), rows([shared()], torch.utils.data.ChainDataset)] == [6] * 5

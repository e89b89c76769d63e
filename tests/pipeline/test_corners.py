"""Where features meet: states across epochs, edits in place, seeds of endless datasets, and copies."""

import copy
import pickle
import random
import shutil

import pytest
import torch

from shardscope import ConfigurationError, DataLoader, StreamingDataset, TransformError, merge_states, mix
from shardscope.testing import tar_bytes
from tests.formats.samples import warnings_noted
from tests.integrations.conftest import on_ranks
from tests.pipeline.support import flat, loader_of, stored, take, write_numbers


@pytest.fixture
def folder(tmp_path):
    return write_numbers(tmp_path, [30, 35])


def test_a_rank_that_ran_dry_before_the_others_has_nothing_left_in_a_merged_state(folder):
    def loader(rank, ranks, state=None):
        dataset = StreamingDataset(folder, rank=rank, world_size=ranks, uneven="keep", block_bytes=1000)
        return loader_of(dataset.filter(lambda _: True), 2, state=state)

    take(first := loader(0, 1), 10)
    behind, ahead = (loader(rank, 2, stored(first)) for rank in (0, 1))
    take(behind, 2)
    list(ahead)
    merged = merge_states([stored(behind), stored(ahead)])
    assert flat(loader(0, 1, merged)) == flat(loader(0, 2, stored(behind)))
    resumed = loader(1, 2, merged)
    assert (flat(resumed), flat(resumed)) == ([], list(range(33, 65)))


def test_states_of_different_steps_of_one_order_do_not_merge(folder):
    one, other = (
        loader_of(StreamingDataset(folder, partitions=4, rank=rank, world_size=2).repeat()) for rank in (0, 1)
    )
    take(one, 5), take(other, 2)
    with pytest.raises(ConfigurationError, match="after the same step"):
        merge_states([stored(one), stored(other)])


def test_map_batches_finds_the_bad_sample_though_its_function_edits_in_place(folder):
    def inverted(samples):
        for sample in samples:
            sample["inverse"] = 1 / (sample.pop("n") - 5)
        return samples

    def loader(on_error):
        dataset = StreamingDataset(folder, on_error=on_error, transform=lambda n: {"n": n})
        return loader_of(dataset.map_batches(inverted, 32))

    assert flat(loader("skip")) == [{"inverse": 1 / (n - 5)} for n in range(65) if n != 5]
    with pytest.raises(TransformError, match=r"line 6.*ZeroDivisionError"):
        list(loader("raise"))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("uneven", ["drop", "pad", "keep"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_length_is_the_number_of_steps_under_partitions(folder, uneven, ranks, drop_last):
    dataset = StreamingDataset(folder, partitions=4, uneven=uneven, rank=0, world_size=ranks)
    loader = loader_of(dataset, drop_last=drop_last)
    assert len(loader) == sum(1 for _ in loader)


@pytest.mark.parametrize("kind", [DataLoader, torch.utils.data.DataLoader])
def test_an_endless_dataset_never_seeds_the_trainer(folder, kind):
    random.seed(1)
    before = random.getstate()
    take(kind(StreamingDataset(folder, transform=abs).repeat(), 4, generator=torch.Generator()), 2)
    assert random.getstate() == before


def test_draws_after_repeat_differ_between_seeds_and_between_sources(folder, tmp_path):
    def draws(folder, seed):
        return take(loader_of(StreamingDataset(folder, seed=seed).repeat().map(lambda _: random.random())), 1)

    assert draws(folder, 1) == draws(folder, 1) != draws(folder, 2)
    assert draws(folder, 1) != draws(write_numbers(tmp_path / "other", [9]), 1)


def test_without_workers_collate_fn_may_fill_one_buffer_again_and_again(folder):
    buffer = torch.empty(1, dtype=torch.long)
    loader = loader_of(StreamingDataset(folder), 1, collate_fn=lambda batch: buffer.fill_(batch[0]))
    assert [batch.item() for batch in loader] == list(range(65))


def test_a_copy_of_a_loader_has_its_own_place(folder):
    loader = loader_of(StreamingDataset(folder))
    other = copy.copy(loader)
    take(loader, 2), take(other, 1)
    assert (stored(loader)["batches"], stored(other)["batches"]) == (2, 1)


@pytest.mark.parametrize("by", ["sample", "microshard"])
def test_a_part_of_a_split_cannot_be_leased(folder, by):
    part = StreamingDataset(folder).split({"train": 0.5, "test": 0.5}, by=by)["train"]
    with pytest.raises(ConfigurationError, match="other parts too"):
        _ = part.view


@pytest.mark.parametrize(("workers", "partitions"), [(2, None), (0, 2)])
def test_one_rank_that_pads_ends_its_epoch_under_torchs_loader(folder, workers, partitions):
    dataset = StreamingDataset(folder, uneven="pad", partitions=partitions, batch_size=1)
    loader = torch.utils.data.DataLoader(dataset.filter(lambda n: n < 40), None, num_workers=workers)
    assert set(seen := take(loader, 100)) == set(range(40)) and len(seen) <= 41


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_warning_of_many_repeats_advises_a_shuffle_only_where_there_is_none(folder, shuffle, monkeypatch):
    def job():
        noted = warnings_noted(monkeypatch)
        dataset = StreamingDataset(folder, shuffle=shuffle).flat_map(lambda n: [n] * (200 if n == 0 else 1))
        has_long_share = sum(int(batch) == 0 for batch in DataLoader(dataset)) >= 200
        advised = ["shuffle=True" in each for each in noted if "ran out" in each]
        assert advised == ([] if has_long_share else [not shuffle])

    on_ranks(2, job)


def test_a_repeat_refuses_the_state_of_another_name_rather_than_start_over(folder, tmp_path_factory):
    take(loader := loader_of(StreamingDataset(folder).repeat()), 2)
    moved = shutil.copytree(folder, tmp_path_factory.mktemp("elsewhere") / "copy")
    with pytest.raises(ConfigurationError, match=f"a place in '{folder.name}', and none in 'copy'"):
        loader_of(StreamingDataset(moved).repeat(), state=stored(loader))
    renamed = StreamingDataset(moved, name=folder.name).repeat()
    assert take(loader_of(renamed, state=stored(loader)), 1) == [[6, 7, 8]]


def test_decode_after_a_mix_unpickles_only_the_source_that_allows_it(tmp_path):
    def source(name, **options):
        (tmp_path / f"{name}.tar").write_bytes(tar_bytes([{"__key__": name, "pkl": pickle.dumps(7)}]))
        return StreamingDataset(tmp_path / f"{name}.tar", name=name, **options)

    sources = [source("foreign"), source("trusted", allow_pickle=True)]
    for order in (sources, sources[::-1]):
        blend = mix(dict.fromkeys(order, 1))
        assert [each["pkl"] for each in blend.filter(lambda s: s["__key__"] == "trusted").decode()] == [7]
        with pytest.raises(ConfigurationError, match=r"'foreign'.*allow_pickle"):
            list(blend.decode())


@pytest.mark.parametrize("uneven", ["keep", "drop", "pad"])
def test_a_skipped_sample_costs_only_itself_under_drop_last(folder, uneven):
    dataset = StreamingDataset(folder, transform=lambda n: n // (n != 4), on_error="skip", uneven=uneven)
    loader = loader_of(dataset, drop_last=True)
    assert take(loader, 2)[1] == [3, 5, 3]
    assert list(loader.repeats()) == [False, False, True]

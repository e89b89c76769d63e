"""Lines of the promise that random cases do not reach: onward, bounded, and even without a manifest."""

import json

import pytest
import torch

from shardscope import ConfigurationError, CorruptDataError, StreamingDataset, mix
from tests.pipeline.support import flat, loader_of, stored, take, with_states, write_numbers
from tests.support.shards import write_shards

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(params=[True, False], ids=["manifest", "no manifest"])
def folder(request, tmp_path):
    return write_numbers(tmp_path / "numbers", [40, 20, 40], indexed=request.param)


def test_after_a_loop_that_was_left_early(folder):
    def loops(dataset):
        loader = loader_of(dataset, 5)
        return [flat(take(loader, 2)) for _ in range(10)]

    assert loops(StreamingDataset(folder)) == [list(range(10))] * 10
    assert len(set(map(tuple, loops(StreamingDataset(folder, shuffle=True))))) == 10
    assert sorted(flat(loops(StreamingDataset(folder, shuffle=True).repeat()))) == list(range(100))


@pytest.mark.parametrize("endless", [False, True])
def test_a_look_moves_nothing(folder, endless):
    dataset = StreamingDataset(folder, shuffle=True)
    loader = loader_of(dataset.repeat() if endless else dataset)
    assert next(iter(loader)) == take(loader, 3)[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_each_pass_of_torchs_loader_is_the_next_epoch(folder, workers):
    theirs = torch.utils.data.DataLoader(
        StreamingDataset(folder, shuffle=True), 5, num_workers=workers, collate_fn=list
    )
    first, second = flat(theirs), flat(theirs)
    assert first != second and sorted(first) == sorted(second) == list(range(100))


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_under_torchs_loader_short_loops_move_on_and_one_ranks_look_does_not(
    tmp_path, workers, persistent, is_wrapped
):
    folder = write_numbers(tmp_path, [200, 200])

    def loader(rank):
        dataset = StreamingDataset(folder, shuffle=True, rank=rank, world_size=2)
        outer = torch.utils.data.ChainDataset([dataset]) if is_wrapped else dataset
        options = {"num_workers": workers, "persistent_workers": persistent, "collate_fn": list}
        return dataset, torch.utils.data.DataLoader(outer, 5, **options)

    (first, looked_at), (second, other) = loader(0), loader(1)
    look = next(iter(looked_at))
    loops = [take(each, 2) for each in (looked_at, looked_at, other, other)]
    assert look == loops[0][0] and len({str(each) for each in loops}) == 4
    assert sorted(flat(looked_at) + flat(other)) == list(range(400))
    assert first.epoch == second.epoch == 2


def test_a_look_within_a_loop_of_torchs_loader_leaves_the_next_epoch_as_it_was(tmp_path):
    dataset = StreamingDataset(write_numbers(tmp_path, [40]), shuffle=True)
    theirs = torch.utils.data.DataLoader(dataset, 5)
    for _ in zip(range(2), theirs, strict=False):
        next(iter(theirs))
    next(iter(theirs))
    assert dataset.epoch == 1


def test_a_look_moves_nothing_though_torchs_worker_reads_all_ahead(tmp_path):
    dataset = StreamingDataset(write_numbers(tmp_path, [9]), shuffle=True)
    theirs = torch.utils.data.DataLoader(dataset, 10, num_workers=1, collate_fn=list)
    assert [next(iter(theirs))] == list(theirs) != list(theirs)


def test_partitions_give_torchs_loader_our_batches_or_ask_for_their_size(folder):
    def theirs(**options):
        dataset = StreamingDataset(folder, shuffle=True, partitions=4, **options).repeat()
        return torch.utils.data.DataLoader(dataset, 5, collate_fn=list)

    assert take(theirs(batch_size=5), 30) == take(loader_of(theirs().dataset, 5), 30)
    assert len(take(theirs().dataset, 7)) == 7
    with pytest.raises(ConfigurationError, match="pass batch_size= to the dataset"):
        take(theirs(), 1)


def test_each_epoch_of_a_fixed_length_goes_on_where_the_last_stopped(folder):
    loader = loader_of(StreamingDataset(folder, shuffle=True, batches_per_epoch=4), 5)
    assert sorted(flat(flat(loader) for _ in range(5))) == list(range(100))


def test_the_larger_part_of_a_mix_goes_on_in_the_next_epoch(folder, tmp_path):
    small = StreamingDataset(write_numbers(tmp_path / "small", [20], 1000))
    loader = loader_of(mix({StreamingDataset(folder, shuffle=True): 1, small: 1}), 2)
    large = [n for _ in range(4) for n in flat(loader) if n < 1000]
    assert len(set(large)) == len(large) >= 80


def test_it_goes_on_too_from_a_state_of_the_epochs_last_batch(folder, tmp_path):
    small = StreamingDataset(write_numbers(tmp_path / "small", [20], 1000))
    blend = mix({StreamingDataset(folder).filter(bool): 1, small: 1})
    batches, states = with_states(loader_of(blend, 2))
    resumed = loader_of(blend, 2, state=states[-1])
    resumed.set_epoch(1)
    large = [n for n in flat(batches) + flat(resumed) if n < 1000]
    assert large == list(range(1, len(large) + 1)) and len(large) >= 40


@pytest.mark.parametrize("format", ["tar", "jsonl"])
def test_one_file_without_a_manifest_feeds_many_ranks_evenly(tmp_path, format):
    if format == "tar":
        write_shards(tmp_path, [2000], 1000)
    else:
        (tmp_path / "a.jsonl").write_text(
            "".join(f'{{"cls": {n}, "": "{"x" * 2000}"}}\n' for n in range(2000))
        )
    options = {
        "shuffle": True,
        "transform": lambda sample: int(sample["cls"]),
        "uneven": "keep",
        "world_size": 16,
    }
    shares = [list(StreamingDataset(tmp_path, rank=rank, **options)) for rank in range(16)]
    assert sorted(flat(shares)) == list(range(2000))
    assert 115 <= min(map(len, shares)) <= max(map(len, shares)) <= 135


def test_a_filter_in_front_does_not_hide_that_nearly_all_are_bad(folder):
    dataset = StreamingDataset(folder, on_error="skip").filter(lambda n: n % 2).map(lambda n: n // 0)
    with pytest.raises(CorruptDataError, match="Nearly all"):
        list(loader_of(dataset))


@pytest.mark.parametrize("by", ["sample", "microshard"])
def test_get_stays_inside_a_part(tmp_path, by):
    part = StreamingDataset(write_numbers(tmp_path, [60])).split({"a": 0.5, "b": 0.5}, by=by)["b"]
    own = list(part)
    assert [part.get(at) for at in range(len(own))] == own
    with pytest.raises((ConfigurationError, IndexError), match="no position"):
        part.get(len(own))


def test_a_state_does_not_grow_with_the_ranks_that_a_job_has_had(tmp_path):
    def after_halving(ranks):
        def loader(ranks, state=None):
            return loader_of(
                StreamingDataset(tmp_path, shuffle=True, rank=0, world_size=ranks), 1, state=state
            )

        take(first := loader(ranks), 2)
        take(second := loader(ranks // 2, stored(first)), 2)
        return len(json.dumps(stored(second)))

    write_numbers(tmp_path, [2000])
    assert after_halving(320) < after_halving(32) + 20


def test_seek_reaches_a_far_lap_of_endless_data(tmp_path):
    loader = loader_of(StreamingDataset(write_numbers(tmp_path, [7])).repeat())
    loader.seek(10**12)
    assert next(iter(loader)) == [(3 * 10**12 + at) % 7 for at in range(3)]

"""Under torch's own loader, no timing gives the workers of one pass different epochs.

Each test holds a worker back until another has got ahead.
"""

import multiprocessing

import pytest
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from shardscope import StreamingDataset
from tests.pipeline.support import flat, take, write_numbers

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")


@pytest.fixture
def dataset(tmp_path):
    return StreamingDataset(write_numbers(tmp_path, [50, 50]), shuffle=True)


def loader(dataset, kind=DataLoader, start="fork", **options):
    return kind(dataset, 5, num_workers=2, collate_fn=list, multiprocessing_context=start, **options)


def epoch(dataset, number):
    same = dataset.map(int)
    same.set_epoch(number)
    return flat(loader(same))


class Late(IterableDataset):
    """Worker 1 begins nothing until worker 0 has begun the dataset `lead` times."""

    def __init__(self, dataset, lead, laps=(None,), start="fork"):
        self.dataset, self.lead, self.laps, self.begun = dataset, lead, laps, 0
        self.is_ahead = multiprocessing.get_context(start).Event()

    def __iter__(self):
        for chosen in self.laps:
            if chosen is not None:
                self.dataset.set_epoch(chosen)
            if get_worker_info().id == 1:
                assert self.is_ahead.wait(100)
            samples, self.begun = iter(self.dataset), self.begun + 1
            if self.begun == self.lead:
                self.is_ahead.set()
            yield from samples


class Eager(Late):
    """As a dataset itself does, it begins when a pass does, and not at the first sample."""

    def __iter__(self):
        samples = super().__iter__()
        return (each for part in ([next(samples)], samples) for each in part)


def test_a_worker_that_starts_after_a_look_is_over(dataset):
    theirs = loader(Eager(dataset, lead=2), persistent_workers=True)
    next(iter(theirs))
    assert [flat(theirs) for _ in range(3)] == [epoch(dataset, number) for number in range(3)]


@pytest.mark.parametrize(("laps", "numbers"), [([None] * 3, [0, 1, 2]), ([4, 2, 7], [4, 2, 7])])
def test_a_worker_that_is_laps_behind_in_a_wrapper(dataset, laps, numbers):
    batches = list(loader(Late(dataset, 3, laps), prefetch_factor=30))
    assert flat(batches) == flat(epoch(dataset, number) for number in numbers)
    assert flat(loader(dataset)) == epoch(dataset, numbers[-1] + 1)


def test_a_worker_that_starts_after_another_loader_has_moved_the_dataset_on(dataset):
    late = Late(dataset, lead=None)
    batches = iter(loader(late))
    first = next(batches)
    assert flat(loader(dataset)) == epoch(dataset, 0)
    dataset.set_epoch(9)
    late.is_ahead.set()
    assert first + flat(batches) == epoch(dataset, 0)
    assert flat(loader(dataset)) == epoch(dataset, 9)


def test_a_dataset_that_workers_only_read_ahead_into_stays_where_it_is(dataset):
    later = Late(dataset.map(int), lead=1)
    batches = iter(loader(dataset + later, prefetch_factor=30))
    assert later.is_ahead.wait(100)
    assert len(take(batches, 18)) == 18
    assert flat(loader(dataset + later)) == epoch(dataset, 1) + epoch(dataset, 0)


class MadeInTheWorker(IterableDataset):
    def __init__(self, folder):
        self.folder, self.dataset = folder, None

    def __iter__(self):
        if self.dataset is None:
            self.dataset = StreamingDataset(self.folder, shuffle=True)
        samples = iter(self.dataset)
        return iter(list(samples)) if get_worker_info().id else samples  # one reads to its end at once


def test_a_dataset_that_each_worker_makes_and_keeps(dataset, tmp_path):
    theirs = loader(MadeInTheWorker(tmp_path), persistent_workers=True)
    next(iter(theirs))
    take(theirs, 2)
    assert [flat(theirs), flat(theirs)] == [epoch(dataset, 1), epoch(dataset, 2)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_rank_that_starts_after_another_has_finished_with_their_parents_dataset(dataset, workers):
    def rank():
        results.put([flat(DataLoader(dataset, 5, num_workers=workers, collate_fn=list)) for _ in range(2)])

    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    for _ in range(2):
        (process := context.Process(target=rank)).start()
        process.join()
        assert process.exitcode == 0
    first, second = results.get(), results.get()
    assert first == second and first[0] != first[1]


def test_workers_that_are_not_forked(dataset):
    late = Eager(dataset, lead=2, start="forkserver")
    theirs = loader(late, start="forkserver", persistent_workers=True)
    next(iter(theirs))
    assert [flat(theirs), flat(theirs)] == [epoch(dataset, 0), epoch(dataset, 1)]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("steps", [3, 20, None])
def test_torchdata_goes_on_to_the_epoch_after_its_state(dataset, steps, persistent):
    first, second = (
        loader(each, StatefulDataLoader, persistent_workers=persistent)
        for each in (dataset.map(int), dataset)
    )
    first.dataset.set_epoch(5)
    seen = flat(take(first, steps) if steps else first)
    second.load_state_dict(first.state_dict())
    assert seen + (flat(second) if steps else []) == epoch(dataset, 5)
    assert flat(second) == epoch(dataset, 6)

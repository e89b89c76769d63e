"""The trainer's side of the workers' messages."""

import threading
import time

import pytest

from shardscope import DataLoader, StreamingDataset
from tests.support import wait_until
from tests.support.shards import batches_of, flat, number_of, write_shards

received_by = []


def note_the_thread(number):
    received_by.append(threading.current_thread())
    return number


class Noted:
    """Says which thread unpickles it."""

    def __init__(self, samples):
        self.number = samples[0]
        time.sleep(0.01)  # too slow to share a message with another

    def __reduce__(self):
        return note_the_thread, (self.number,)


def inbox_threads():
    return {thread for thread in threading.enumerate() if thread.name == "shardscope-inbox"}


@pytest.fixture
def dataset(tmp_path):
    received_by.clear()
    return StreamingDataset(write_shards(tmp_path, [10, 10]), transform=number_of)


def test_the_next_batch_is_received_during_the_step_and_is_not_in_the_state(dataset):
    loader = DataLoader(dataset, num_workers=1, collate_fn=Noted)
    batches = iter(loader)
    assert next(batches) == 0
    wait_until(lambda: len(received_by) >= 2)
    assert threading.current_thread() not in received_by
    resumed = DataLoader(dataset, num_workers=1)
    resumed.load_state_dict(loader.state_dict())
    assert flat(batches_of(resumed)) == list(range(1, 20))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_pass_left_open_takes_nothing_from_the_next_and_no_thread_stays(dataset, persistent):
    before, loader = inbox_threads(), DataLoader(dataset, 2, num_workers=2, persistent_workers=persistent)
    left_open = iter(loader)
    next(left_open)
    assert sorted(flat(batches_of(loader))) == list(range(20))
    left_open.close()
    assert sorted(flat(batches_of(loader))) == list(range(20))
    del loader, left_open
    wait_until(lambda: inbox_threads() <= before)


def test_a_timeout_runs_only_while_the_trainer_waits(dataset, tmp_path):
    def collate(samples):
        if samples[0]:
            wait_until((tmp_path / "go").exists)
        time.sleep(0.01)
        return samples

    batches = iter(DataLoader(dataset, 10, num_workers=1, collate_fn=collate, timeout=4))
    next(batches)
    time.sleep(4.5)
    (tmp_path / "go").touch()
    assert next(batches) == list(range(10, 20))


hold, held = threading.Event(), threading.Event()


def arrive_slowly_once(samples):
    if hold.is_set() and samples[0] == 2:
        hold.clear()
        held.set()
        time.sleep(1.5)
    return samples


class Slow(list):
    def __reduce__(self):
        time.sleep(0.01)
        return arrive_slowly_once, (list(self),)


def test_a_message_that_outlasts_its_pass_takes_nothing_from_the_next(dataset):
    def collate(samples):
        time.sleep(0.01)
        return Slow(samples)

    loader = DataLoader(dataset, 2, num_workers=1, persistent_workers=True, collate_fn=collate)
    hold.set()
    for _ in loader:
        assert held.wait(30)
        break
    seen = []
    for batch in loader:
        seen += batch
        time.sleep(0.1)
    assert seen == list(range(20))

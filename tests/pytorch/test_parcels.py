import itertools
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from shardscope.pytorch import parcels


def in_turn(queues):
    return [item for turn in itertools.zip_longest(*queues) for item in turn if item is not None]


@given(st.lists(st.lists(st.integers(1, 6), max_size=6), min_size=1, max_size=5), st.integers(0, 4))
def test_batches_come_in_the_same_order_however_they_were_packed(sizes, first):
    workers, numbers = len(sizes), itertools.count()
    sent = [
        [
            [SimpleNamespace(worker=(first + at) % workers, number=next(numbers)) for _ in range(n)]
            for n in each
        ]
        for at, each in enumerate(sizes)
    ]
    singly = in_turn([[item for parcel in each for item in parcel] for each in sent])
    lists = parcels.unpacked(iter(in_turn(sent)), workers, first % workers)
    assert [item for ready in lists for item in ready] == singly


def test_a_worker_that_is_far_ahead_sends_singly():
    packed = list(parcels.packed(range(100), rounds_taken=lambda: 0))
    assert [item for parcel in packed for item in parcel] == list(range(100))
    assert {len(parcel) for parcel in packed[-75:]} == {1}

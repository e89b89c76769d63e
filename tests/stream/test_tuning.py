"""How many requests a worker keeps in flight."""

import contextlib
import heapq
import random
import threading
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardscope import ReadAhead, Retry, StreamingDataset
from shardscope.stream import tuning
from shardscope.stream.client import Client
from shardscope.stream.prefetch import Prefetcher
from shardscope.stream.tasks import Task
from shardscope.testing import Faults, tar_bytes
from tests.support import wait_until

MOST = 512
TINY, PIECE, RANGE = 4 << 10, 768 << 10, 8 << 20


def simulate(latency, size, count, fixed=None, link=1.2e9, is_refused=lambda in_flight: False):
    """The moment at which each read ends, and the number then in flight.

    A connection carries 90 MB/s, all of them together `link`, and a request takes 0.3 ms of the one CPU.
    """
    seen, now, cpu_free, link_free, under_way, ends = tuning.Seen(), 0.0, 0.0, 0.0, [], []
    while len(ends) < count:
        while len(under_way) < (fixed or tuning.in_flight(seen, now, MOST)):
            cpu_free = max(cpu_free, now) + 0.0003
            answered = cpu_free + latency
            if is_refused(len(under_way) + 1):
                heapq.heappush(under_way, (answered, now, 0))
                continue
            link_free = max(link_free, answered) + size / link
            heapq.heappush(under_way, (max(link_free, answered + size / 90e6), now, answered))
        now, sent_at, answered = heapq.heappop(under_way)
        if answered:
            seen = tuning.after_answer(seen, sent_at, answered - sent_at, size, now - answered)
            ends.append((now, len(under_way) + 1))
        else:
            seen = tuning.after_refusal(seen, MOST)
    return ends


@pytest.mark.parametrize("size", [TINY, PIECE, RANGE])
@pytest.mark.parametrize("latency", [0.005, 0.03, 0.4])
def test_it_is_within_a_tenth_of_the_best_fixed_number(latency, size):
    best = min(simulate(latency, size, 8000, fixed)[-1][0] for fixed in (16, 64, MOST))
    assert simulate(latency, size, 8000)[-1][0] < best * 1.1


@pytest.mark.parametrize("latency", [0.005, 0.03, 0.4])
def test_the_first_window_takes_at_most_one_round_trip_more(latency):
    best = simulate(latency, PIECE, 160, MOST)[-1][0]
    assert simulate(latency, PIECE, 160)[-1][0] < best + latency + 0.02


def test_a_slow_link_is_not_met_with_many_requests():
    assert max(count for _, count in simulate(0.1, PIECE, 500, link=10e6)) < 48


def test_a_queue_of_our_own_making_never_passes_for_distance():
    assert max(count for _, count in simulate(0.001, TINY, 120_000)) < 48


def test_a_store_that_serves_one_request_at_a_time_is_not_given_a_long_queue():
    seen, sent, waits = tuning.Seen(), [], []
    for turn in range(2000):
        sent += [turn * 0.045] * (tuning.in_flight(seen, turn * 0.045, MOST) - len(sent))
        waits.append((turn + 1) * 0.045 - sent[0])
        seen = tuning.after_answer(seen, sent.pop(0), waits[-1], TINY, 0)
    assert max(waits[500:]) < 5


def test_it_follows_a_store_that_has_moved_away():
    near = tuning.after_answer(tuning.Seen(), 0, 0.001, TINY, 0)
    assert tuning.in_flight(tuning.after_answer(near, 11, 0.4, TINY, 0), 12, MOST) == MOST


def test_it_settles_at_what_a_throttling_store_allows_and_then_recovers():
    refusals = []

    def is_refused(in_flight):
        refusals.append(in_flight > 5 and len(refusals) < 2000)
        return refusals[-1]

    ends = simulate(0.03, TINY, 4000, is_refused=is_refused)
    assert sum(refusals[1000:2000]) < 150
    assert ends[-1][1] > 100


def test_refusals_by_chance_cost_no_more_than_their_own_time():
    chance = random.Random(0)
    stormy = simulate(0.03, RANGE, 2000, is_refused=lambda _: chance.random() < 0.05)
    assert stormy[-1][0] < simulate(0.03, RANGE, 2000)[-1][0] * 1.05


@given(st.lists(st.none() | st.tuples(*[st.floats(0, 1e4)] * 4)), st.integers(1, MOST))
def test_the_number_stays_within_its_bounds(answers, most):
    seen = tuning.Seen()
    for answer in answers:
        seen = tuning.after_answer(seen, *answer) if answer else tuning.after_refusal(seen, most)
        assert 1 <= tuning.in_flight(seen, answer[0] if answer else 0, most) <= most


class Gate:
    """Tasks that stay under way until they are let through."""

    def __init__(self):
        self.inside, self._passes = [], threading.Semaphore(0)

    def tasks(self, name, count):
        def run(_):
            self.inside.append(name)
            self._passes.acquire(timeout=20)
            self.inside.remove(name)
            return name

        return [Task("", 0, run)] * count

    def let_through(self, count):
        self._passes.release(count)


def test_the_readers_of_a_process_share_one_number_and_none_goes_without():
    gate = Gate()
    readers = [Prefetcher(gate.tasks(name, 100), 0, lambda _: 24) for name in range(12)]
    for reader in readers:
        reader.fill()
    wait_until(lambda: len(gate.inside) > 24 and len(set(gate.inside)) == 12)
    assert len(gate.inside) <= 24 * 3  # the first ones took more, and keep it until those tasks end

    def is_shared():
        gate.let_through(1)
        return len(gate.inside) <= 24 and len(set(gate.inside)) == 12

    wait_until(is_shared)
    gate.let_through(1200)
    for name, reader in enumerate(readers):
        with reader:
            assert list(reader) == [name] * 100


def test_a_reader_follows_the_number_up_and_down():
    gate, level = Gate(), [2]
    with Prefetcher(gate.tasks("a", 200), 0, lambda _: level[0]) as reader:
        reader.deepen()
        reader.fill()
        wait_until(lambda: len(gate.inside) == 2)
        level[0] = 20
        gate.let_through(1)
        wait_until(lambda: len(gate.inside) == 20)
        level[0] = 3
        gate.let_through(17)
        wait_until(lambda: len(gate.inside) == 3)
        gate.let_through(200)
        assert list(reader) == ["a"] * 200


def test_the_first_batch_of_many_tiny_shards_waits_for_few_of_them(store):
    url, ahead = f"s3://bucket-{uuid.uuid4().hex}/", ReadAhead(connections=8)
    shard = tar_bytes([{"__key__": "a", "txt": "a"}])
    for number in range(3200):
        store.put(f"{url}{number}.tar", shard)

    def requests(**options):
        before = store.counts()
        with contextlib.closing(iter(StreamingDataset(url, read_ahead=ahead, **options))) as samples:
            next(samples)
        return (store.counts() - before).requests

    assert requests() < 40
    assert 1000 < requests(shuffle=True) < 1700


def test_a_distant_store_gets_more_connections_unless_they_are_set_and_the_order_is_the_same(store):
    url = f"s3://bucket-{uuid.uuid4().hex}/"
    for number in range(200):
        store.put(f"{url}{number}.txt", b"a")

    def read(latency, **options):
        store.set_faults(Faults())
        dataset = StreamingDataset(url, format="files", shuffle=True, **options)
        store.set_faults(Faults(latency=latency))
        before = store.counts()
        return [sample["__key__"] for sample in dataset], (store.counts() - before).connections

    (fixed, few), (tuned, many) = read(0.01, read_ahead=ReadAhead(connections=4)), read(0.4)
    assert fixed == tuned
    assert few < 8 and many > 32


def test_throttling_lowers_the_number_and_answers_raise_it_again(store):
    client, url = Client({"retry": Retry(backoff_seconds=0.001, max_backoff_seconds=0.001)}), "s3://bucket/a"
    store.put(url, b"a")
    store.script(url, *["throttle"] * 12)
    assert client.read_whole(url) == b"a"
    assert client.connections(url) == 4
    for _ in range(16):
        client.read_whole(url)
    assert client.connections(url) == 6

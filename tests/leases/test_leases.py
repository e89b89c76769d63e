import dataclasses
import itertools
import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardscope
from shardscope import ConfigurationError, DataLoader, StreamingDataset, leases
from shardscope.leases import CostModel, Lease, LeaseBook, LeasePlanner, Receipt
from tests.support.cli import run_cli
from tests.support.shards import batches_of, flat, number_of, write_shards

ALL = list(range(100))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("leased")
    shardscope.index(write_shards(folder, [40, 25, 35]), target_bytes="18KB")
    return folder


@pytest.fixture(scope="module")
def view(folder):
    return leases.view(folder)


def lease_of(view, planner=None, **arguments):
    defaults = {"run": "r", "window": 0, "peer": "a", "now": time.time()} | (
        {} if "peers" in arguments else {"budget": 30}
    )
    return (planner or LeasePlanner()).lease(view, **defaults | arguments)


def loader_of(source, lease, workers=0, **options):
    dataset = StreamingDataset(source, lease=lease, transform=number_of, shuffle=True, **options)
    return DataLoader(dataset, batch_size=4, num_workers=workers)


budgets = st.dictionaries(st.sampled_from("abcd"), st.integers(1, 60), min_size=1)


@given(st.lists(budgets, min_size=40, max_size=40), st.booleans())
def test_leases_never_overlap_and_cover_everything_before_repeating(view, windows, is_kept):
    seen, after, count, kept = [], None, len(view.microshards), LeasePlanner() if is_kept else None
    for window, peers in enumerate(windows):
        granted = [
            lease_of(view, kept, window=window, peer=peer, peers=peers, after=after) for peer in sorted(peers)
        ]
        assert all(each.samples <= peers[each.peer] or len(each.microshards) == 1 for each in granted)
        numbers = [portion.number for each in granted for portion in each.microshards]
        assert len(set(numbers)) == len(numbers) > 0
        seen += numbers
        after = None if is_kept else granted[0]
        if len(seen) >= 2 * count:
            break
    assert sorted(seen[:count]) == sorted(seen[count:]) == list(range(count))


def test_a_lease_follows_its_settings_and_survives_json(view):
    lease = lease_of(view, LeasePlanner(duration_seconds=60), now=1000)
    assert (
        Lease.from_json(lease.to_json())
        == lease
        == lease_of(view, LeasePlanner(duration_seconds=60), now=1000)
    )
    assert lease.expires_at == 1060
    assert lease.microshards != lease_of(view, run="other").microshards
    assert len(lease_of(view, LeasePlanner(max_microshards=2), budget=999).microshards) == 2
    by_bytes = lease_of(view, LeasePlanner(CostModel(per_byte=1, per_sample=0)), budget=100_000)
    assert 70_000 < sum(each.bytes for each in by_bytes.microshards) <= 100_000


def test_each_mistake_has_its_own_error(view, folder, tmp_path):
    shardscope.index(write_shards(tmp_path, [9], first=500))
    foreign = leases.view(tmp_path)
    for message, mistake in {
        "budget of 'a' must be a number above 0": lambda: lease_of(view, budget=0),
        "duration_seconds": lambda: LeasePlanner(duration_seconds=0),
        "no microshards": lambda: lease_of(view, only=[]),
        "plan of view .* does not know": lambda: lease_of(view, only=foreign.microshards),
        "has no entry in this dataset's manifest": lambda: loader_of(folder, lease_of(foreign)),
        "tokenizer_hash": lambda: loader_of(folder, lease_of(view), tokenizer_hash="x"),
        "peers= must hold 'a'": lambda: lease_of(view, peers={"b": 1}),
        "Upgrade": lambda: Lease.from_json('{"shardscope": "lease", "version": 9}'),
        "receipt is damaged": lambda: Receipt.from_json('{"shardscope": "receipt", "version": 1}'),
    }.items():
        with pytest.raises(shardscope.ShardscopeError, match=message):
            mistake()


def test_a_book_keeps_leases_by_window_and_peer(view):
    book = LeaseBook()
    for window, peer in itertools.product(range(3), "ab"):
        book.add(lease_of(view, window=window, peer=peer))
    assert (book.evict_before(2), len(book), book.get(1, "a"), book.get(2, "b").peer) == (4, 2, None, "b")


def test_a_leased_dataset_has_one_order_whatever_the_rank(view, folder, monkeypatch):
    lease = lease_of(view)
    expected = batches_of(loader_of(folder, lease))
    assert len(set(flat(expected))) == len(flat(expected)) == lease.samples
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    assert batches_of(loader_of(folder, Lease.from_json(lease.to_json()))) == expected
    assert batches_of(loader_of(folder, dataclasses.replace(lease, microshards=()))) == []


def test_one_microshard_twice_over_http_is_two_requests(store, tmp_path):
    url = write_shards(store, [10, 10])
    shardscope.index(url)
    lease, before = lease_of(leases.view(url), budget=1), store.counts()
    runs = [
        batches_of(loader_of(f"{store.endpoint}/bucket/train/", lease, cache_dir=tmp_path)) for _ in range(2)
    ]
    assert (store.counts() - before).requests == 2
    assert runs[0] == runs[1] == batches_of(loader_of(url, lease))


@pytest.mark.parametrize("workers", [0, 2])
def test_what_a_stopped_peer_left_is_leased_again_sample_for_sample(view, folder, tmp_path, workers):
    seen, left = [], None
    for turn, steps in enumerate([7, 3, 99]):
        loader = loader_of(
            folder, lease_of(view, budget=100, window=turn, only=left), workers, shuffle_bytes="50KB"
        )
        received = flat(batches_of(itertools.islice(loader, steps)))
        receipt = loader.receipt()
        assert (receipt.samples, receipt.outcome) == (
            len(received),
            "completed" if steps == 99 else "stopped",
        )
        leases.save(receipt, tmp_path / f"{turn}.json")
        seen, left = seen + received, receipt.remaining
        audit = run_cli("audit", folder, tmp_path, "--json")
        assert (audit.status, json.loads(audit.stdout)["covered"]) == (int(bool(left)), len(seen))
    assert sorted(seen) == ALL


def test_an_expired_lease_stops_and_says_so(view, folder, monkeypatch):
    lease = lease_of(view, budget=100)
    loader, received = loader_of(folder, lease), []
    for batch in loader:
        received += batch.tolist()
        monkeypatch.setattr(time, "time", lambda: lease.expires_at + 1)
    monkeypatch.undo()
    receipt = loader.receipt()
    assert (receipt.outcome, receipt.lease, receipt.samples, len(received)) == ("expired", lease.id, 4, 4)
    assert sum(each.samples for each in receipt.remaining) == 96


@pytest.mark.parametrize(("uneven", "missed", "fillers"), [("keep", 0, 0), ("drop", 1, 0), (None, 0, 2)])
def test_the_receipts_of_ranks_show_what_was_dropped_and_omit_rows_that_only_fill(
    view, folder, uneven, missed, fillers
):
    receipts, repeats = [], 0
    for rank in range(3):
        loader = DataLoader(StreamingDataset(folder, shuffle=True, rank=rank, world_size=3, uneven=uneven), 8)
        for _ in loader:
            receipts.append(loader.receipt())  # each replaces the one before
            repeats += int(loader.repeats().sum())
    audit = leases.audit(view, receipts)
    assert (sum(each.samples for each in audit.missed), audit.repeated, repeats) == (missed, (), fillers)
    assert (audit.receipts, audit.covered, audit.clean) == (3, 100 - missed, not missed)


def test_a_receipt_does_not_claim_skipped_samples(view, folder):
    loader = DataLoader(
        StreamingDataset(folder, on_error="skip", transform=lambda s: 1 // (s["cls"] != b"7")), 8
    )
    with pytest.raises(ConfigurationError, match="first pass"):
        loader.receipt()
    list(loader)
    assert (loader.receipt().samples, loader.receipt().skipped) == (99, 1)
    assert not leases.audit(view, [loader.receipt()]).clean


def test_a_receipt_spans_a_change_of_batch_size_and_owns_up_to_a_dropped_tail(view, folder):
    lease = lease_of(view, budget=100)
    first = loader_of(folder, lease)
    list(itertools.islice(first, 5))
    second = DataLoader(loader_of(folder, lease).dataset, batch_size=7, drop_last=True)
    second.load_state_dict(first.state_dict())
    assert len(flat(batches_of(second))) == 77
    receipt = second.receipt()
    assert (receipt.samples, sum(each.samples for each in receipt.remaining)) == (97, 3)
    assert leases.audit(view, [first.receipt(), receipt]).repeated == ()


def test_a_planner_that_joins_a_run_late_needs_the_lease_before(view):
    planner = LeasePlanner()
    first, second = (lease_of(view, planner, window=window, peers={"a": 20}) for window in (0, 1))
    with pytest.raises(ConfigurationError, match="lease of window 1 as after="):
        lease_of(view, window=2, peers={"a": 100})
    third = lease_of(view, window=2, peers={"a": 100}, after=second)
    assert third.microshards == lease_of(view, planner, window=2, peers={"a": 100}).microshards
    numbers = [each.number for lease in (first, second, third) for each in lease.microshards]
    assert sorted(numbers) == list(range(len(view.microshards)))


def test_making_up_for_a_loss_takes_the_run_no_further(view):
    first = lease_of(view)
    made_up = lease_of(view, window=1, only=first.microshards, after=first)
    assert lease_of(view, window=2, after=made_up).microshards == lease_of(view, window=1).microshards
    with pytest.raises(ConfigurationError, match="how far the run had got"):
        lease_of(view, window=2, after=lease_of(view, window=1, only=first.microshards))
    planner = LeasePlanner()
    alone, _, later = (
        lease_of(view, planner, window=window, peers={"a": 30}, only=only)
        for window, only in enumerate([None, first.microshards, None])
    )
    assert later.microshards == lease_of(view, window=1, peers={"a": 30}, after=alone).microshards


def test_a_cached_lease_outlives_a_new_upload_of_the_same_data(store, tmp_path):
    shardscope.index(url := write_shards(store, [10, 10]))
    first, second = (lease_of(leases.view(url), budget=1, window=window) for window in (0, 1))
    seen = flat(batches_of(loader_of(url, first, cache_dir=tmp_path)))
    write_shards(store, [10, 10])
    assert sorted(seen + flat(batches_of(loader_of(url, second, cache_dir=tmp_path)))) == list(range(20))


def test_passes_after_the_expiry_leave_the_receipt_and_the_state(folder, view):
    lease = lease_of(view, LeasePlanner(duration_seconds=2), budget=100)
    loader, received = loader_of(folder, lease), 0
    for _ in range(3):
        for batch in loader:
            received += len(batch)
            time.sleep(max(lease.expires_at - time.time(), 0) + 0.01)
    assert (loader.receipt().samples, loader.receipt().outcome) == (received, "expired") == (4, "expired")
    assert loader.state_dict()["batches"] == 1


@pytest.mark.parametrize(
    ("top", "portion"), [({"samples": None}, {}), ({}, {"mask": "abc"}), ({}, {"number": 0.0})], ids=str
)
def test_a_damaged_receipt_is_named_as_such(folder, view, top, portion):
    loader = loader_of(folder, lease_of(view))
    next(iter(loader))
    document = json.loads(loader.receipt().to_json()) | top
    document["microshards"][0] |= portion
    with pytest.raises(shardscope.CorruptDataError, match="receipt is damaged"):
        Receipt.from_json(json.dumps(document))


def test_an_audit_passes_over_any_lease_but_not_over_a_mistyped_folder(folder, view, tmp_path):
    lease = lease_of(view, budget=100)
    list(loader := loader_of(folder, lease))
    leases.save(loader.receipt(), tmp_path / "receipt.json")
    rewritten = json.dumps(json.loads(lease.to_json()), separators=(",", ":"), sort_keys=True)
    (tmp_path / "lease.json").write_text(rewritten)
    assert run_cli("audit", folder, tmp_path).status == 0
    mistyped = run_cli("audit", folder, tmp_path, tmp_path / "peer-2")
    assert mistyped.status and "peer-2" in mistyped.stderr


def test_the_planner_says_what_it_takes_for_a_view_and_for_portions(folder, view):
    with pytest.raises(ConfigurationError, match=r"dataset\.view"):
        lease_of(StreamingDataset(folder))
    for only in ([view.microshards[0].id], view.microshards[0]):
        with pytest.raises(ConfigurationError, match="only= takes portions"):
            lease_of(view, only=only)


def test_a_lease_whose_run_is_a_number_opens(view):
    lease = lease_of(view, run=7)
    assert Lease.from_json(lease.to_json()) == lease

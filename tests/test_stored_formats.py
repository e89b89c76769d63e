"""What version 1 of each of the loader's formats stored must open in every release. Never regenerate it."""

import json
import shutil

import pytest

from shardscope import leases
from shardscope.cache.cache import CacheAccess
from shardscope.sources.finding.cached_listing import parse_listing
from tests.golden.make_loader import FOREVER, URL, loader
from tests.support import REPOSITORY
from tests.support.shards import batches_of, flat

GOLDEN = REPOSITORY / "tests/golden/loader-v1"


@pytest.fixture(autouse=True)
def _data(store):
    for path in (GOLDEN / "data").iterdir():
        store.put(URL + path.name, path.read_bytes())


def test_the_manifest_opens():
    assert len(loader().dataset) == 31
    assert sorted(flat(batches_of(loader()))) == list(range(31))


@pytest.mark.parametrize(("name", "manifest"), [("with", None), ("without", False)])
def test_a_state_loses_nothing(name, manifest):
    saved, resumed = (
        json.loads((GOLDEN / f"state-{name}-manifest.json").read_text()),
        loader(manifest=manifest),
    )
    resumed.load_state_dict(saved["state"])
    rest, released = sorted(flat(batches_of(resumed))), sorted(flat(saved["rest"]))
    assert rest == released if manifest is None else set(rest) >= set(released) > set()


def test_a_lease_is_planned_as_before_and_its_receipt_audits():
    lease, view = leases.Lease.from_json((GOLDEN / "lease.json").read_text()), leases.view(URL)
    planner = leases.LeasePlanner(duration_seconds=FOREVER)
    terms = {"run": "golden", "peer": "b", "now": 0, "peers": {"a": 5, "b": 12}}
    assert lease == [planner.lease(view, window=window, **terms) for window in (0, 1)][-1]
    leased = loader(lease=lease)
    next(iter(leased))
    (stored,) = leases.load_receipts(GOLDEN / "receipt.json")
    assert leases.audit(view, [stored]).covered == 3
    assert stored.reader == leased.receipt().reader  # so that a later receipt replaces it


def test_a_cache_serves_its_entries_and_its_listing_opens(store, tmp_path):
    shutil.copytree(GOLDEN / "cache", tmp_path / "cache")
    # The listing's key holds the port that the store had then, so open it by name.
    (listing,) = (tmp_path / "cache/shardscope-v1").glob("catalog-*")
    stored, _ = CacheAccess(tmp_path / "cache").read(listing.name)
    assert parse_listing(bytes(stored), [URL]).manifest.samples == 31
    assert sorted(flat(batches_of(loader(cache_dir=tmp_path / "cache")))) == list(range(31))
    assert not [request for request in store.requests() if request.url.endswith(".tar")]

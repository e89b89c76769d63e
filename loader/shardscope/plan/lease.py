"""Leases: shares of a dataset for peers that differ in speed and have no fixed rank.

They walk the same seeded order of microshards that an epoch deals to ranks, cut by budget instead.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardscope import checks
from shardscope.errors import ConfigurationError, NotFoundError
from shardscope.plan import stable, versions
from shardscope.plan.manifest import Manifest
from shardscope.plan.stable import Indices
from shardscope.plan.view import (
    Portion,
    View,
    first_unknown,
    indices_of,
    manifest_of,
    portion_of,
    stored_portion,
)

_ROUNDING = 1e-9  # so that a budget of exactly n microshards buys n


@dataclass(frozen=True)
class Lease:
    """Some microshards, given to one peer for a time. Read them with `StreamingDataset(url, lease=lease)`.

    Attributes:
        view: The id of the `leases.View` that it was planned from.
        manifest: The id of that view's manifest.
        run: The run's name.
        window: The window's number, from 0.
        peer: The peer's name.
        issued_at: When it was issued, in seconds since 1970.
        expires_at: When it expires, likewise. Our `DataLoader` then ends the pass, and later ones are empty.
        microshards: The `leases.Portion` of each microshard to read.
        window_end: How many microshards the run has leased by the end of this window, which `after=` reads.
            None for a lease made with `only=` and no `after=`.
    """

    view: str
    manifest: str
    run: str
    window: int
    peer: str
    issued_at: float
    expires_at: float
    microshards: tuple[Portion, ...]
    window_end: int | None

    @property
    def id(self) -> str:
        """A name for the lease, which is the same whenever it was issued."""
        portions = [(each.id, each.mask) for each in self.microshards]
        return stable.digest(self.view, self.run, self.window, self.peer, portions)[:32]

    @property
    def samples(self) -> int:
        """The number of its samples."""
        return sum(each.samples for each in self.microshards)

    def to_json(self) -> str:
        """The lease as JSON text, to store or to send to its peer."""
        return json.dumps(versions.header("lease", 1) | {"id": self.id} | dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Lease":
        """The lease that some JSON holds. Call it on the class.

        Args:
            text: What `to_json()` gave.
        """
        with versions.parsing(text, "lease", 1) as fields:
            del fields["id"]
            fields["microshards"] = tuple(stored_portion(each) for each in fields["microshards"])
            return versions.typed(cls(**fields), but_for="run")  # the planner takes a number for it too


def selection_of(lease: Lease, manifest: Manifest, view: str) -> dict[int, range | Indices]:
    """The lease's samples, by microshard."""
    if unknown := first_unknown(manifest, lease.microshards):
        raise NotFoundError(
            f"The leased microshard {unknown.id} has no entry in this dataset's manifest. "
            "Open the dataset that the lease was planned from, or plan the lease again."
        )
    if lease.view != view:
        raise ConfigurationError(
            f"The lease is for view {lease.view}, and this dataset is view {view}. "
            "Give both the same manifest, preprocessing_hash and tokenizer_hash."
        )
    return {each.number: indices_of(manifest, each) for each in lease.microshards}


@dataclass(frozen=True)
class CostModel:
    """Turns a microshard into the work units of a budget. By default a unit is a sample.

    Args:
        per_byte: Units for each stored byte.
        per_sample: Units for each sample.
        per_token: Units for each token, in data that has token counts.
    """

    per_byte: float = 0.0
    per_sample: float = 1.0
    per_token: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value != 0:
                checks.positive(f"CostModel.{name}", value)
        if not any(vars(self).values()):
            raise ConfigurationError("A CostModel needs a cost above 0 for bytes, samples or tokens.")


@dataclass(frozen=True)
class LeasePlanner:
    """Plans leases for peers that differ in speed and have no fixed rank.

    A run goes in numbered windows, and in each a peer gets one lease. Successive windows cover the dataset
    before any microshard repeats, and then go round in a new order.

    Args:
        cost: The `leases.CostModel` that says in which unit budgets are.
        max_microshards: The most microshards in one lease. None sets no limit.
        duration_seconds: How long a lease lasts.
    """

    cost: CostModel = CostModel()
    max_microshards: int | None = None
    duration_seconds: float = 3600.0

    def __post_init__(self) -> None:
        checks.positive("duration_seconds", self.duration_seconds)
        if self.max_microshards is not None:
            checks.whole_number("max_microshards", self.max_microshards, 1)

    def lease(
        self,
        view: View,
        *,
        run: str,
        window: int,
        peer: str,
        now: float | datetime,
        budget: float | None = None,
        peers: Mapping[str, float] | None = None,
        after: Lease | None = None,
        only: Iterable[Portion] | None = None,
    ) -> Lease:
        """One peer's lease. The same calls give the same leases on any machine.

        A peer gets at least one microshard, even if that is over its budget. But the window that ends a round
        may have fewer microshards than peers, and some leases are then empty.

        Args:
            view: The data, from `leases.view(url)` or `dataset.view`.
            run: The run's name, which chooses the order of the microshards.
            window: The window's number, from 0.
            peer: The peer's name.
            now: The time of issue: `time.time()`, or a `datetime` with a time zone.
            budget: The work units for a peer that knows of no others. It walks an order of its own, so its
                lease may overlap theirs. A new planner takes it to have had this budget from window 0.
            peers: In place of `budget`, every peer's budget in this window, by name. No leases then overlap.
            after: Any lease of the window before, which says how far the run has got. With `peers`, a planner
                that has not planned that window itself needs it.
            only: Lease from just these portions, such as `receipt.remaining` or `audit.missed`, exactly to
                the sample. Such a lease takes the run no further through the dataset.
        """
        window, issued = checks.whole_number("window", window), _seconds(now)
        budgets = _budgets(peer, budget, peers)
        manifest, pool = manifest_of(view), None if only is None else _pool(only)
        if not (manifest if pool is None else pool):
            raise ConfigurationError("There are no microshards to lease.")
        if pool and (unknown := first_unknown(manifest, pool)):
            raise ConfigurationError(f"The plan of view {view.id} does not know the microshard {unknown.id}.")
        if pool and len({each.number for each in pool}) < len(pool):
            raise ConfigurationError("only= names a microshard twice. Take what is left from one audit.")
        if after and (after.view, after.run, after.window) != (view.id, run, window - 1):
            raise ConfigurationError(
                f"after= must be a lease of window {window - 1} of the same run and view."
            )

        # Without peers=, each peer gets an order of its own, so that leases overlap only by chance.
        order = (view.id, run, None if peers else peer)
        walk = _Walk(self._costs(manifest, pool), order, self.max_microshards)
        ends = self._ends.setdefault(order, {-1: 0})
        end = after.window_end if after else None
        start = ends.get(window - 1) if end is None else end
        if pool:  # missed data is read again, so the run's place in the order stays as it was
            numbers = walk.window(0, budgets)[0][peer].tolist()
            if start is not None:
                ends.setdefault(window, start)
        else:
            if start is None and (peers or after):
                raise _unknown_start(window, after)
            if start is None:
                known = max(each for each in list(ends) if each < window)
                start = ends[known]
                for _ in range(known + 1, window):
                    start = walk.window(start, budgets)[1]
            shares, end = walk.window(start, budgets)
            numbers, ends[window] = shares[peer].tolist(), end
        portions = tuple(pool[at] if pool else portion_of(manifest, at) for at in numbers)
        return Lease(
            view.id, manifest.id, run, window, peer, issued, issued + self.duration_seconds, portions, end
        )

    @functools.cached_property
    def _ends(self) -> dict[tuple[object, ...], dict[int, int]]:
        """For each order that was walked, how far it had got by the end of each window."""
        return {}

    def _costs(self, manifest: Manifest, pool: list[Portion] | None) -> NDArray[np.float64]:
        table: Any = manifest.table
        sizes, samples, tokens = (
            np.array([(p.bytes, p.samples, p.tokens) for p in pool]).T
            if pool
            else (table[c] for c in ("length", "samples", "tokens"))
        )
        cost = self.cost
        costs = np.asarray(sizes * cost.per_byte + samples * cost.per_sample + tokens * cost.per_token, float)
        if not costs.any():
            raise ConfigurationError(
                "This data has no token counts. Give the CostModel a cost for samples or bytes."
            )
        return costs


class _Walk:
    """Goes round the microshards in a new order each lap. A window never runs past the end of a lap."""

    def __init__(self, costs: NDArray[np.float64], seed: tuple[object, ...], most: int | None) -> None:
        self._costs, self._seed, self._most = costs, seed, most or len(costs)
        self._lap = -1

    def window(self, position: int, budgets: dict[str, float]) -> tuple[dict[str, Indices], int]:
        size = len(self._costs)
        lap, at = divmod(position, size)
        if lap != self._lap:
            self._lap, self._order = lap, stable.permutation(size, *self._seed, lap)
            self._spent = np.concatenate([[0.0], np.cumsum(self._costs[self._order])])
        shares = {}
        for turn, (peer, budget) in enumerate(budgets.items(), 1):
            affordable = (
                int(np.searchsorted(self._spent, self._spent[at] + budget * (1 + _ROUNDING), "right"))
                - 1
                - at
            )
            # At least one, so that no budget is too small to help; and one left for each peer to come.
            count = min(max(min(affordable, self._most, size - at - (len(budgets) - turn)), 1), size - at)
            shares[peer] = self._order[at : at + count]
            at += count
        return shares, lap * size + at


def _unknown_start(window: int, after: Lease | None) -> ConfigurationError:
    if after:
        return ConfigurationError(
            "after= is a lease made with only=, which doesn't know how far the run had got. "
            "Give that one after= too."
        )
    return ConfigurationError(
        f"This planner has not planned window {window - 1}, so it cannot know which samples the run has had. "
        f"Pass any lease of window {window - 1} as after=, or first plan the earlier windows with this "
        "planner, each with the peers that it had."
    )


def _pool(only: Iterable[Portion]) -> list[Portion]:
    portions = list(only) if isinstance(only, Iterable) else [only]
    if not isinstance(only, Iterable) or not all(isinstance(each, Portion) for each in portions):
        raise ConfigurationError(
            "only= takes portions, such as receipt.remaining, audit.missed or some of view.microshards."
        )
    return sorted(set(portions), key=lambda each: (each.number, each.mask or ""))


def _budgets(peer: str, budget: float | None, peers: Mapping[str, float] | None) -> dict[str, float]:
    if not all(isinstance(name, str) for name in (peer, *(peers or ()))):
        raise ConfigurationError("A peer is named by a string.")
    if peers and (peer not in peers or budget not in (None, peers[peer])):
        raise ConfigurationError(
            f"peers= must hold {peer!r} with its budget, and be the same for every peer."
        )
    budgets: Mapping[str, object] = peers or {peer: budget}
    return {name: checks.positive(f"The budget of {name!r}", budgets[name]) for name in sorted(budgets)}


def _seconds(now: float | datetime) -> float:
    if isinstance(now, datetime) and now.tzinfo:
        return now.timestamp()
    if not isinstance(now, int | float) or not math.isfinite(now):
        raise ConfigurationError(f"now must be time.time() or a datetime with a time zone, not {now!r}.")
    return float(now)


class LeaseBook:
    """Keeps leases in memory, by window and peer. `len(book)` counts them."""

    def __init__(self) -> None:
        self._leases: dict[tuple[int, str], Lease] = {}

    def add(self, lease: Lease) -> None:
        """Keep a lease.

        Args:
            lease: It replaces any other of the same window and peer.
        """
        self._leases[lease.window, lease.peer] = lease

    def get(self, window: int, peer: str) -> Lease | None:
        """A lease that was added, or None.

        Args:
            window: The window's number.
            peer: The peer's name.
        """
        return self._leases.get((window, peer))

    def evict_before(self, window: int) -> int:
        """Forget the leases of earlier windows, and return how many there were.

        Args:
            window: The first window to keep.
        """
        count = len(self._leases)
        self._leases = {key: lease for key, lease in self._leases.items() if key[0] >= window}
        return count - len(self._leases)

    def __len__(self) -> int:
        return len(self._leases)

"""A loader state as the small JSON document that goes into a checkpoint.

Version 1 is one rank's `PassState`, or that of all where they share one. Version 2 adds what stages and
endless mixes need, and can hold the states of all ranks.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardscope.errors import ConfigurationError
from shardscope.plan import stable, versions
from shardscope.plan.deal import Layout
from shardscope.plan.state import OpenBlock, PassState

KIND, NEWEST = "loader state", 2

PARTS_LOST = (
    "parts are missing or changed. torch.distributed.checkpoint does that to a state_dict(), so give "
    "dcp.save and dcp.load the loader itself"
)

_OF_EACH_RANK = ("rank", "epoch", "batches", "cursors", "next_worker")
_OF_VERSION_1 = (*_OF_EACH_RANK, "skipped")
_MOST = 1 << 62
_MOST_PARTITIONS = 1 << 24


@dataclass(frozen=True)
class Checkpoint:
    version: int
    identity: Mapping[str, Any]  # what the dataset that loads it must have in common
    states: tuple[PassState, ...]  # one rank's, or those of all in order
    fingerprints: Mapping[str, str]  # by source: a hash of a few of its bytes
    sources: Mapping[str, Any]  # of an endless mix, by name: a hash of its identity, and its weight
    commits: Mapping[str, str]  # of the hub, by branch: where the data is listed on a resume

    def to_document(self) -> dict[str, Any]:
        first = min(self.states, key=lambda state: state.epoch)
        fields = {"identity": self.identity, "layout": vars(first.layout)}
        fields |= {name: getattr(first, name) for name in _OF_VERSION_1}
        fields["history"] = [[vars(layout), batches] for layout, batches in first.history]  # type: ignore[assignment]
        optional = {name: getattr(first, name) for name in ("opened", "carried", "retired")}
        optional |= {"fingerprints": self.fingerprints, "sources": self.sources, "commits": self.commits}
        if self.version == 1 and first.rank is None and not (first.epoch or first.started):
            # No place to guard yet, and `dcp.load` into this state fails on any key that an older one lacks.
            del optional["fingerprints"]
        if len(self.states) > 1:
            optional["ranks"] = [
                {name: getattr(each, name) for name in _OF_EACH_RANK} for each in self.states
            ]
            fields |= {"rank": None, "cursors": {}}  # type: ignore[dict-item]
        header = versions.header(KIND, NEWEST if len(self.states) > 1 else self.version)
        # Only JSON's own types, which is also what torch.load accepts by default.
        document = dict(json.loads(json.dumps(header | fields | {n: v for n, v in optional.items() if v})))
        # Ranks with their own cursors and unequal steps.
        may_be_apart = first.rank is not None and first.layout.ranks > 1 and first.layout.uneven == "keep"
        if document["version"] > 1 or may_be_apart or first.history:
            # By rank, since torch.distributed.checkpoint keeps just one rank's value of a shared key.
            document["checksum"] = {str(document["rank"]): _checksum(document)}
        return document

    @classmethod
    def from_document(cls, document: object) -> "Checkpoint":
        fields = versions.check_header(document, KIND, NEWEST, "This state")
        with damage_named():
            fields = json.loads(json.dumps(fields))  # a copy, in one set of types
            expect(all(each == _checksum(fields) for each in fields.get("checksum", {}).values()), PARTS_LOST)
            states = tuple(_state(_of_rank(fields, each)) for each in fields.get("ranks", [{}]))
            expect(
                [each.rank for each in states] == [*range(states[0].layout.ranks)] or "ranks" not in fields
            )
            optional = (dict(fields.get(name, {})) for name in ("fingerprints", "sources", "commits"))
            return cls(fields["version"], dict(fields["identity"]), states, *optional)


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """One state from the `state_dict()` of every rank, in any order. Every rank can load it."""
    if isinstance(states, Mapping | str | bytes) or not isinstance(states, Iterable):
        raise ConfigurationError("merge_states takes a list, with the loader state of each rank.")
    checkpoints = [Checkpoint.from_document(each) for each in states]
    if not checkpoints:
        raise ConfigurationError("merge_states got no states. Pass the loader state of each rank.")
    every = [state for checkpoint in checkpoints for state in checkpoint.states]
    first, earliest = checkpoints[0], min(every, key=lambda state: state.epoch)
    for other in checkpoints:
        _expect_alike(_settings(first), _settings(other))
    # A rank that ran dry before the others may already stand at the start of the next epoch.
    current = [each for each in every if each.epoch != earliest.epoch + 1 or each.started]
    one_order = "partitions" in first.identity and first.identity.get("until") == "forever"
    in_step = earliest.rank is None or earliest.layout.uneven != "keep" or one_order
    for state in current:
        names = ("epoch", "history", "opened", *("batches",) * in_step)
        _expect_alike(*({name: getattr(each, name) for name in names} for each in (earliest, state)))
    if earliest.rank is None:
        skipped = {rank: count for state in current for rank, count in state.skipped.items()}
        return replace(first, states=(replace(earliest, skipped=skipped),)).to_document()

    by_rank: dict[int | None, PassState] = {}
    for state in every:
        if by_rank.setdefault(state.rank, state) != state:  # tensor-parallel ranks give the same twice
            raise ConfigurationError(f"Two of these states are of rank {state.rank}, and they differ.")
    ranks = range(earliest.layout.ranks)
    if missing := [rank for rank in ranks if rank not in by_rank]:
        some = ", ".join(map(str, missing[:8])) + (" and others" if len(missing) > 8 else "")
        raise ConfigurationError(
            f"The job had {len(ranks)} ranks, and there is no state of rank {some}. Pass the state of each."
        )
    return replace(first, states=tuple(by_rank[rank] for rank in ranks)).to_document()


@contextlib.contextmanager
def damage_named() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ConfigurationError(
            f"This loader state is damaged: {error!r}. Use another checkpoint."
        ) from None


def expect(condition: object, what: str = "its parts do not fit together") -> None:
    if not condition:
        raise ValueError(what)


def in_range(value: Any, least: int = 0, most: int = _MOST) -> int:
    expect(type(value) is int and least <= value <= most, f"{value!r} is out of range")
    return int(value)


def differences(was: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    changed = [name for name in {**was, **now} if was.get(name) != now.get(name)]
    return "; ".join(f"{name} was {was.get(name)!r} and is now {now.get(name)!r}" for name in changed)


def _checksum(document: Mapping[str, Any]) -> str:
    names = ("epoch", "batches", "cursors", "history", "opened", "carried", "retired", "ranks", "sources")
    return stable.digest(json.dumps([document.get(name) for name in names], sort_keys=True))[:8]


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    return {**checkpoint.identity, **vars(checkpoint.states[0].layout), "sources": checkpoint.sources}


def _expect_alike(one: Mapping[str, Any], other: Mapping[str, Any]) -> None:
    if name := next((name for name in {**one, **other} if one.get(name) != other.get(name)), None):
        raise ConfigurationError(
            f"These states are not of one moment of one job: {name} is {one.get(name)!r} in one and "
            f"{other.get(name)!r} in another. Save every rank's state after the same step."
        )


def _layout(fields: Mapping[str, Any]) -> Layout:
    layout = Layout(**fields)
    in_range(in_range(layout.ranks, 1) * in_range(layout.workers, 1), most=_MOST_PARTITIONS)
    in_range(layout.batch_size, 1, 1 << 31)
    expect(layout.uneven in ("drop", "pad", "keep") and layout.drop_last in (True, False), repr(layout))
    return layout


def _of_rank(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The shared fields are of the earliest epoch, so a rank that is in the next has none of its past."""
    fields = {**shared, **own}
    if fields["epoch"] != shared["epoch"]:
        fields |= {"history": [], "opened": [], "carried": [], "skipped": {}}
    return fields


def _state(fields: Mapping[str, Any]) -> PassState:
    layout, rank = _layout(fields["layout"]), fields["rank"]
    return PassState(
        in_range(fields["epoch"]),
        layout,
        in_range(fields["batches"]),
        {name: in_range(samples) for name, samples in fields["skipped"].items()},
        tuple((_layout(earlier), in_range(batches)) for earlier, batches in fields["history"]),
        None if rank is None else in_range(rank, most=layout.ranks - 1),
        dict(fields["cursors"].items()),
        in_range(fields["next_worker"], most=layout.workers - 1),
        tuple(tuple(map(in_range, each)) for each in fields.get("opened", ())),
        tuple(OpenBlock(*map(in_range, each)) for each in fields.get("carried", ())),
        dict(fields.get("retired", {}).items()),
    )

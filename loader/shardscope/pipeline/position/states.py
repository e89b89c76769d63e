"""A position as the JSON document that goes into a checkpoint.

All that varies in shape is one text, since torch.distributed.checkpoint flattens a state and loads only the
keys that a fresh one has.
"""

import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any, cast

from shardscope.errors import ConfigurationError
from shardscope.pipeline.dataset import Dataset
from shardscope.pipeline.nodes.base import HUGE
from shardscope.pipeline.nodes.tree import Tree, fingerprints_of
from shardscope.pipeline.position.dealing import parsed_places
from shardscope.pipeline.position.position import Position, Stint
from shardscope.pipeline.position.translating import translated, with_earlier
from shardscope.pipeline.read.windows import Cutting
from shardscope.pipeline.spec import revisions
from shardscope.pipeline.spec.definition import Pipeline
from shardscope.pipeline.spec.identity import (
    digests_of,
    expect_same_content,
    expect_same_identity,
    expect_same_sources,
    holders_of,
    identity_of,
    note_new_mixture,
)
from shardscope.pipeline.spec.subsets import with_sources
from shardscope.pipeline.stored import documents
from shardscope.plan import versions
from shardscope.plan.damage import damage_named, differences, expect, in_range
from shardscope.plan.deal import Job, parsed_layout

KIND, VERSION = "loader state", 3

_COUNTS = ("steps", "job_batches", "moves")
_MOST_STINTS = 10_000


def to_document(position: Position, scope: Mapping[str, Any] = {}, **more: Any) -> dict[str, Any]:
    description, places = position.tree.description, position.places
    fields = {
        "identity": description["identity"] | dict(scope),
        "digests": {**position.retired, **description["digests"]},
        "stints": [[vars(layout), mixture, batches] for layout, mixture, batches in position.stints],
        "places": None if places is None else {str(number): place for number, place in places.items()},
        "earlier": {str(lap): document for lap, document in position.earlier.items()},
    }
    names = ("epoch", "lap", "must_go_round", *_COUNTS, "rows_left", "skipped")
    return _document(description | fields | {name: getattr(position, name) for name in names} | more)


def from_document(
    dataset: Dataset,
    document: object,
    job: Job,
    scope: Mapping[str, Any] = {},
    partitions: range | None = None,
) -> Position:
    """Refuses that of another dataset. One on the hub moves to the state's commits.

    `scope` and `partitions` are for the state of one worker of another library's loader.
    """
    is_earlier = _is_of_earlier_release(document)
    fields = cast(dict[str, Any], document) if is_earlier else fields_of(document)
    with damage_named():
        commits = dict(fields.get("commits", {}))
        pipeline = revisions.as_saved(dataset.pipeline, commits)
        if is_earlier:
            position = translated(pipeline, fields, job, scope, partitions)
        else:
            as_saved = _with_saved_files(pipeline, fields["sources"])
            _expect_same_data(as_saved, fields, scope)
            position = _position(as_saved, fields)
    dataset.pipeline = pipeline
    if (position.steps or position.epoch) and revisions.commits_of(pipeline).keys() <= commits.keys():
        revisions.mark_settled(pipeline)  # the ranks agreed before they read
    return position


def _is_of_earlier_release(document: object) -> bool:
    return bool(versions.check_header(document, KIND, VERSION, "This state")["version"] < VERSION)


def fields_of(document: object) -> dict[str, Any]:
    outer = versions.check_header(document, KIND, VERSION, "This state")
    with damage_named():
        fields = json.loads(outer["position"])
        del fields["checksum"]
        expect(outer == _document(fields))
        return dict(fields)


def merge_states(states: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the ranks' own loader states into one that any number of ranks can load.

    Only ranks that have neither a process group nor known counts need it. Otherwise rank 0's state is whole.

    Args:
        states: The `loader.state_dict()` of every rank after the same step, in any order.
    """
    if isinstance(states, Mapping | str | bytes) or not isinstance(states, Iterable):
        raise ConfigurationError("merge_states takes a list, with the loader state of each rank.")
    if not (states := list(states)):
        raise ConfigurationError("merge_states got no states. Pass the loader state of each rank.")
    if all(map(_is_of_earlier_release, states)):
        return documents.merged(states)
    every = list(map(fields_of, states))
    with damage_named():
        return _document(_merged(every))


def _merged(every: list[dict[str, Any]]) -> dict[str, Any]:
    first = min(every, key=lambda each: (each["epoch"], -each["steps"]))
    layout = parsed_layout(first["stints"][-1][0])
    # Under "keep", a rank that ran dry before the others may already stand at the start of the next epoch.
    is_loose = layout.uneven == "keep" and first["identity"].get("until") != "forever"
    current = [
        each for each in every if not (is_loose and each["epoch"] == first["epoch"] + 1 and not each["steps"])
    ]
    for each in current:
        was, now = (_moment(fields, is_loose) for fields in (first, each))
        if changes := differences(was, now):
            raise ConfigurationError(
                f"These states are not of one moment of one job: {changes}. Save every rank's state after "
                "the same step."
            )
    merged = first | {
        name: {k: v for each in current for k, v in each[name].items()} for name in ("skipped", "earlier")
    }
    if all(each["places"] is None for each in current):
        return merged
    places: dict[str, Any] = {}
    for partition, place in (item for each in current for item in (each["places"] or {}).items()):
        places[partition] = max(places.get(partition, place), place, key=lambda own: own[0])
    missing = [at for at in range(layout.partitions) if str(at) not in places]
    if len(missing) > (len(every) - len(current)) * len(first["places"] or ()):
        raise ConfigurationError(
            f"There is no state of rank {missing[0] % layout.ranks}. Pass the state of each rank."
        )
    return merged | {"places": places | {str(at): [0, None, 0] for at in missing}}


def _moment(fields: Mapping[str, Any], is_loose: bool) -> dict[str, Any]:
    layout, mixture, _ = fields["stints"][-1]
    counts = {name: fields[name] for name in ("epoch", "moves", *(() if is_loose else ("steps",)))}
    return {**fields["identity"], **layout, "mixture": mixture, **counts}


def _document(fields: Mapping[str, Any]) -> dict[str, Any]:
    """All keys must be text, or they would sort another way once loaded.

    Besides the text, a state has a few figures for people and frameworks to read.
    """
    text = json.dumps(fields, separators=(",", ":"), sort_keys=True)
    checksum = hashlib.sha256(f"[{text}]".encode()).hexdigest()[:8]
    figures = {"epoch": fields["epoch"], "batches": fields["steps"], "layout": dict(fields["stints"][-1][0])}
    return versions.header(KIND, VERSION) | figures | {"position": f'{{"checksum":"{checksum}",{text[1:]}'}


def _with_saved_files(pipeline: Pipeline, sources: Mapping[str, Any]) -> Pipeline:
    """A resumed epoch keeps the files that it began with."""
    return with_sources(
        pipeline, lambda path, now: (path in sources and now.as_of(*sources[path][:2])) or now
    )


def _expect_same_data(pipeline: Pipeline, fields: Mapping[str, Any], scope: Mapping[str, Any]) -> None:
    expect_same_identity(fields["identity"], identity_of(pipeline) | dict(scope))
    expect_same_sources(pipeline, fields["digests"], digests_of(pipeline))
    _refuse_moved_sources(pipeline, fields)
    for path, kinds in holders_of(pipeline).items() if fields["places"] else ():
        expect_same_identity({"stages": fields["holders"].get(path, kinds)}, {"stages": kinds})
    if any(each[2] for each in fields["sources"].values()):
        now = fingerprints_of(pipeline)
        for path, input in pipeline.sources():
            expect_same_content(input.source.name, fields["sources"].get(path, [None] * 3)[2], now[path])


def _refuse_moved_sources(pipeline: Pipeline, fields: Mapping[str, Any]) -> None:
    """A source whose folder has another name would pass for a new one, and be read again from its start."""
    were, now = fields["digests"], digests_of(pipeline)
    gone = [name for name in fields["stints"][-1][1] or () if name not in now]
    new = [part.name for part in pipeline.parts if part.is_named_by_folder and part.name not in were]
    fingerprints = fingerprints_of(pipeline) if gone and new else {}
    for old, name in itertools.product(gone, new):
        # A manifest's id is the same anywhere. Other data is known by its URLs, and has a fingerprint.
        is_indexed, was = were[old] == now[name], fields["sources"].get(f"/{old}", [None] * 3)[2]
        if was == fingerprints[f"/{name}"] and (is_indexed or was):
            going_on = f"pass name={old!r}" if is_indexed else "read it from its earlier place"
            raise ConfigurationError(
                f"The source {name!r} has the data that {old!r} had when this state was saved. To go on "
                f"where that was, {going_on}. To read it from its start, pass name={name!r}."
            )


def _expect_same_pieces(tree: Tree, were: Mapping[str, str]) -> None:
    for path, input in tree.pipeline.sources():
        if were.get(path, now := tree.piece_ids[path]) != now:
            raise ConfigurationError(
                f"{input.source.name!r} is cut into other pieces than when this state was saved, so a resume "
                "would lose and repeat samples. Its manifest was made anew, or its server's support for "
                "ranges has changed. Put that back as it was, or start without the state."
            )


def _position(pipeline: Pipeline, fields: Mapping[str, Any]) -> Position:
    cuttings = {
        path: Cutting(in_range(grain, 1), in_range(window_bytes), in_range(least, 1))
        for path, (grain, window_bytes, least) in fields["cuttings"].items()
    }
    earlier = {int(lap): document for lap, document in fields["earlier"].items()}
    tree = with_earlier(Tree.of(pipeline, cuttings), earlier)
    stints = tuple(
        Stint(parsed_layout(layout), mixture, in_range(batches))
        for layout, mixture, batches in fields["stints"]
    )
    expect(0 < len(stints) <= _MOST_STINTS)
    if fields["places"] or any(each.batches for each in stints):
        _expect_same_pieces(tree, fields["pieces"])
    note_new_mixture(pipeline.name, stints[-1].mixture, tree.mixture)
    return Position(
        tree,
        in_range(fields["epoch"]),
        in_range(fields["lap"], -HUGE),
        stints,
        fields["places"] and parsed_places(tree.root, stints[-1].layout, fields["places"]),
        bool(fields["must_go_round"]),
        steps=in_range(fields["steps"]),
        job_batches=in_range(fields["job_batches"]),
        moves=in_range(fields["moves"]),
        rows_left=fields["rows_left"] and in_range(fields["rows_left"]),
        skipped={rank: in_range(count) for rank, count in fields["skipped"].items()},
        earlier=earlier,
        retired=fields["digests"],
    )

"""What flows through a pipeline: values, each with the id of the sample that it came from."""

from typing import Any

# The sample's name and the URL of its shard. Where those do not lead back to it, its source's name and its
# (microshard, index) or None follow. See also `derived_id`.
SampleId = tuple[Any, ...]
Item = tuple[Any, SampleId]  # a sample, or what stages have made of it


def derived_id(ids: list[SampleId], number: int) -> SampleId:
    """For an item that a stage made of others: the first one's name and URL, a number, and all ids."""
    return ids[0][0], ids[0][1], number, ids


def is_derived(id: SampleId) -> bool:
    return len(id) > 2 and isinstance(id[2], int)


def short_id(id: SampleId) -> SampleId:
    """As much as tells an item from all others."""
    return id[: 3 if is_derived(id) else 2]


def described(id: SampleId) -> str:
    return f"{id[0]!r} of {id[1]}"

"""What flows through a pipeline: values, each with the id of the sample that it came from."""

from typing import Any

# The sample's name and the URL of its shard. Where those do not lead back to it, its source's name and its
# (microshard, index) or None follow. See also `combined_id`.
SampleId = tuple[Any, ...]
Item = tuple[Any, SampleId]  # a sample, or what stages have made of it


def combined_id(ids: list[SampleId]) -> SampleId:
    """For an item made of several samples: the name and URL of the first, and then the ids of all."""
    return ids[0][0], ids[0][1], ids


def is_combined(id: SampleId) -> bool:
    return isinstance(id[-1], list)


def described(id: SampleId) -> str:
    return f"{id[0]!r} of {id[1]}"

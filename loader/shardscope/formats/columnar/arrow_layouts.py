"""Checks that an Arrow array is safe to read: that its offsets and indices lie inside its buffers.

pyarrow's full validation also refuses values that it reads well, such as a decimal with more digits than its
type states. So what fails it is checked again as a type of the same layout, in which any value is allowed.
"""

from typing import Any

from shardscope.decoding.arrow_values import pyarrow


def check(array: Any) -> None:
    """Raises pyarrow's error. Text that is not UTF-8 passes, and costs only its own row later."""
    arrow = pyarrow()
    try:
        (array.view(arrow.binary()) if array.type == arrow.string() else array).validate(full=True)
    except arrow.ArrowInvalid:
        array.validate()
        _as_bytes(array).validate(full=True)


def _as_bytes(array: Any) -> Any:
    """`array` is as it was read, so neither it nor its children are slices."""
    arrow, kind = pyarrow(), array.type
    types = arrow.types
    if isinstance(kind, arrow.BaseExtensionType):
        return _as_bytes(array.storage)
    if types.is_dictionary(kind):
        return arrow.DictionaryArray.from_arrays(array.indices, _as_bytes(array.dictionary), safe=False)
    if types.is_decimal(kind) or (types.is_temporal(kind) and not types.is_interval(kind)):
        return array.view(arrow.binary(kind.bit_width // 8))
    if types.is_string(kind) or types.is_large_string(kind):
        return array.view(arrow.binary() if types.is_string(kind) else arrow.large_binary())
    if not kind.num_fields:
        return array
    if types.is_run_end_encoded(kind):
        children = [array.run_ends, _as_bytes(array.values)]
        twin = arrow.run_end_encoded(kind.run_end_type, children[1].type)
    elif types.is_struct(kind) or types.is_union(kind):
        children = [_as_bytes(array.field(at)) for at in range(kind.num_fields)]
        fields = [arrow.field("", child.type) for child in children]
        twin = (
            arrow.struct(fields) if types.is_struct(kind) else arrow.union(fields, kind.mode, kind.type_codes)
        )
    else:
        children = [_as_bytes(array.values)]
        twin = _list_like(kind, children[0].type)
    return arrow.Array.from_buffers(twin, len(array), array.buffers()[: kind.num_buffers], children=children)


def _list_like(kind: Any, items: Any) -> Any:
    arrow = pyarrow()
    if arrow.types.is_fixed_size_list(kind):
        return arrow.list_(items, kind.list_size)
    name = str(kind).partition("<")[0]  # large_list, list_view and so on, which are also pyarrow's functions
    return arrow.list_(items) if name in ("list", "map") else getattr(arrow, name)(items)

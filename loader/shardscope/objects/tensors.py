"""What is special to torch. It is loaded only when a pulled tree holds tensors."""

import importlib
import sys
from types import ModuleType
from typing import Any

from numpy.typing import NDArray

from shardscope.errors import ConfigurationError

# numpy lacks many of torch's types, so a tensor travels as an array of a type with the same width.
_DTYPES_BY_CARRIER = {
    "uint8": "bool uint8 int8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu "
    "float4_e2m1fn_x2",
    "int16": "int16 uint16 float16 bfloat16",
    "int32": "int32 uint32 float32 complex32",
    "int64": "int64 uint64 float64 complex64",
    "complex128": "complex128",
}
CARRIERS = {name: carrier for carrier, names in _DTYPES_BY_CARRIER.items() for name in names.split()}

# Kinds of value that are stored as a `Series` of their parts, such as a sparse tensor's indices and values.
COMPOSITES = ("sparse_tensor", "quantized_tensor", "tensor_dtype")


def load_torch() -> ModuleType:
    return importlib.import_module("torch")


def is_a(value: object, *class_names: str) -> bool:
    """Whether the value is of exactly one of these classes of torch, which it cannot be without torch."""
    return type(value).__name__ in class_names and (
        "torch" in sys.modules and type(value).__module__.partition(".")[0] == "torch"
    )


def is_tensor(value: object) -> bool:
    return is_a(value, "Tensor", "Parameter", "Buffer")


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> Any:
    torch = load_torch()
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ConfigurationError(
            f"The tree holds the dtype {name!r:.50}, which this torch lacks. Upgrade it."
        )
    return dtype


def unsupported(tensor: Any) -> str | None:
    """What keeps a tensor from being stored as its elements in order."""
    if tensor.is_meta:
        return "a tensor on the meta device, which has no data"
    if tensor.is_nested or str(tensor.layout) != "torch.strided":
        return f"a {'nested' if tensor.is_nested else tensor.layout} tensor"
    return None if dtype_name(tensor.dtype) in CARRIERS else f"a tensor of {tensor.dtype}"


def needs_copy(tensor: Any) -> bool:
    return bool(not tensor.is_cpu or tensor.is_conj() or tensor.is_neg())


def to_carrier(tensor: Any) -> NDArray[Any]:
    """The same memory as an array, unless the tensor `needs_copy`."""
    carrier = dtype_named(CARRIERS[dtype_name(tensor.dtype)])
    array: NDArray[Any] = tensor.detach().resolve_conj().resolve_neg().cpu().view(carrier).numpy()
    return array


def from_carrier(array: NDArray[Any], dtype: str) -> Any:
    return load_torch().from_numpy(array).view(dtype_named(dtype))


def take_apart(value: Any) -> tuple[str, list[Any]] | None:
    """The type and the parts of one of the COMPOSITES; None for anything else."""
    if is_a(value, "dtype"):
        return "tensor_dtype", [dtype_name(value)]
    if is_tensor(value) and value.is_sparse:
        return "sparse_tensor", [value._indices(), value._values(), list(value.shape), value.is_coalesced()]
    if is_tensor(value) and dtype_name(value.dtype) in ("qint8", "quint8", "qint32"):
        if "per_tensor" in str(value.qscheme()):
            return "quantized_tensor", [value.int_repr(), value.q_scale(), value.q_zero_point(), None]
        channels = [value.q_per_channel_scales(), value.q_per_channel_zero_points()]
        return "quantized_tensor", [value.int_repr(), *channels, value.q_per_channel_axis()]
    return None


def put_together(type_name: str, parts: list[Any]) -> Any:
    torch = load_torch()
    if type_name == "tensor_dtype":
        (name,) = parts
        return dtype_named(name)
    if type_name == "sparse_tensor":
        indices, values, shape, coalesced = parts
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=True)
    integers, scale, zero_point, axis = parts
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(integers, scale, zero_point)
    return torch._make_per_channel_quantized_tensor(integers, scale, zero_point, axis)

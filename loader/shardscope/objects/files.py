"""Trees from and to .safetensors and .npz files."""

import importlib
import os
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardscope import checks
from shardscope.errors import ConfigurationError, CorruptDataError, NotFoundError
from shardscope.objects import tensors
from shardscope.objects.trees import place
from shardscope.storage.local import replacing

# A safetensors header's own metadata travels under this key of `_metadata`, so the tree stays a state_dict.
_HEADER = "__metadata__"


def load(file: Path) -> dict[str, Any]:
    is_npz = _is_npz(file)
    if not file.is_file():
        raise NotFoundError(f"{file} does not exist, or is not a file. Check the path.")
    return _load_npz(file) if is_npz else _load_safetensors(file)


def check_destination(file: Path, overwrite: bool) -> None:
    if not _is_npz(file):
        _safetensors()
    if file.is_dir() or not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
        raise ConfigurationError(f"Cannot write {file}. Name a file in a folder that exists and is writable.")
    if file.exists() and not overwrite:
        raise ConfigurationError(f"{file} exists. Choose another name, or replace it with --force.")


def save(tree: Any, file: Path) -> int:
    """Write the file whole or not at all, and return the number of arrays. Nested keys are joined by dots."""
    arrays: dict[str, Any] = {}
    for path, array in _leaves(tree, ()):
        name = ".".join(map(str, path)) or "arr_0"
        if name in arrays:
            raise ConfigurationError(f"Two arrays would both be named {name!r}. Pull a part with --path.")
        arrays[name] = _as_array(array, name) if _is_npz(file) else _as_tensor(array, name)
    with replacing(file) as partial:
        if _is_npz(file):
            _save_npz(arrays, partial)
        else:
            _save_safetensors(arrays, getattr(tree, "_metadata", None), partial)
    return len(arrays)


def _is_npz(file: Path) -> bool:
    if file.suffix.lower() not in (".npz", ".safetensors"):
        raise ConfigurationError(
            f"{file} must end in .safetensors or .npz. For other trees, use shardscope.objects from Python."
        )
    return file.suffix.lower() == ".npz"


def _safetensors() -> Any:
    return checks.optional_module("safetensors", "safetensors", "A .safetensors file")


def _load_npz(file: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(file) as archive:
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                for name in archive.namelist()
            }
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise CorruptDataError(f"{file} is not an .npz file of plain arrays: {error}") from None


def _load_safetensors(file: Path) -> dict[str, Any]:
    safetensors = _safetensors()
    try:
        with safetensors.safe_open(file, "pt") as opened:
            names, metadata = opened.keys(), opened.metadata()
            tree = {name: opened.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise CorruptDataError(f"{file} is not a .safetensors file: {error}") from None
    if not metadata:
        return tree
    ordered: Any = OrderedDict(tree)
    # Sorted, or the tree's id would change: safetensors gives these in another order on each run.
    ordered._metadata = {_HEADER: dict(sorted(metadata.items()))}
    return ordered  # type: ignore[no-any-return]


def _save_npz(arrays: dict[str, Any], file: str) -> None:
    # Not np.savez, which takes an array named "file" for its own argument.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _save_safetensors(arrays: dict[str, Any], metadata: object, file: str) -> None:
    header = metadata.get(_HEADER) if isinstance(metadata, dict) else None
    try:
        importlib.import_module("safetensors.torch").save_file(arrays, file, header)
    except (_safetensors().SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise ConfigurationError(f"Cannot write the tree as .safetensors: {error}") from None


def _leaves(tree: Any, path: tuple[object, ...]) -> Iterator[tuple[tuple[object, ...], Any]]:
    if isinstance(tree, dict | list | tuple):
        for step, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _leaves(item, (*path, step))
    elif tensors.is_tensor(tree):
        yield path, tree
    elif isinstance(tree, np.ndarray | np.generic):
        yield path, np.asarray(tree)
    else:
        raise ConfigurationError(
            f"{place(path)} is of type {type(tree).__name__}, and a file holds only arrays. "
            "Pull a part with --path or --only, or use shardscope.objects from Python."
        )


def _as_array(array: Any, name: str) -> Any:
    try:
        return array if isinstance(array, np.ndarray) else array.numpy()
    except TypeError:
        raise ConfigurationError(
            f"An .npz file cannot hold {name!r} ({array.dtype}). Use .safetensors."
        ) from None


def _as_tensor(array: Any, name: str) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    try:
        return tensors.load_torch().from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    except TypeError:
        raise ConfigurationError(
            f"A .safetensors file cannot hold {name!r} ({array.dtype}). Use .npz."
        ) from None

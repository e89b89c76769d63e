"""Seeds `random`, NumPy and torch from a place in the data, so that random draws resume too."""

import contextlib
import hashlib
import pickle
import random
import struct
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

_PLACE = struct.Struct("<QQ")
_SEEDS = struct.Struct("<QII")


def seed(scope: int, place: int) -> None:
    # NumPy and torch have the same generator, so they need different seeds.
    for_random, for_numpy, for_torch = _SEEDS.unpack(
        hashlib.blake2s(_PLACE.pack(scope, place), digest_size=_SEEDS.size).digest()
    )
    random.seed(for_random)
    np.random.seed(for_numpy)
    if generator := _torch_generator():
        generator.manual_seed(for_torch)  # torch.manual_seed would seed every device, at 40 times the cost


def fingerprint() -> bytes:
    """Changes when any of the generators is seeded or drawn from."""
    of_random, of_numpy, of_torch = _snapshot()
    return pickle.dumps((of_random, of_numpy, None if of_torch is None else of_torch.numpy()))


def _snapshot() -> tuple[Any, ...]:
    generator = _torch_generator()
    return random.getstate(), np.random.get_state(legacy=False), generator and generator.get_state()


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """For a pipeline in the trainer's own process, whose draws must not depend on ours."""
    of_random, of_numpy, of_torch = _snapshot()
    try:
        yield
    finally:
        random.setstate(of_random)
        np.random.set_state(of_numpy)
        if of_torch is not None:
            _torch_generator().set_state(of_torch)


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)

"""Pickles, which are loaded only when the user allows it."""

import pickle
from typing import Any

from shardscope.errors import ConfigurationError


def refused(what: str) -> ConfigurationError:
    return ConfigurationError(
        f"{what} is pickled, and loading a pickle can run any code. "
        "Pass allow_pickle=True if you trust the data."
    )


def load(data: bytes, allowed: bool) -> Any:
    if not allowed:
        raise refused("It")
    return pickle.loads(data)

"""When two callers' settings are the same, so that they can share a store or a client."""

import dataclasses
import inspect
import os
from collections.abc import Hashable, Mapping

_VARIABLES = (
    *("AWS_", "AZURE_", "IDENTITY_", "HF_", "HUGGING_FACE_"),
    *("GOOGLE_", "CLOUDSDK_", "STORAGE_EMULATOR_", "API_ENDPOINT_"),
    *("RETRYING_STREAM_", "REQUESTS_CA_", "SSL_CERT_", "HTTP", "NO_PROXY"),
)


def key(options: Mapping[str, object]) -> Hashable:
    """Equal for equal options in an equal environment. What is kept under it must keep them alive."""
    environment = sorted(item for item in os.environ.items() if item[0].upper().startswith(_VARIABLES))
    return *((name, _key_of(options[name])) for name in sorted(options)), *environment


def _key_of(value: object) -> Hashable:
    if isinstance(value, Mapping):
        return repr(dict(value))
    if isinstance(value, str | None) or _is_frozen_dataclass(value):
        return value
    # Only ids: a user's callable may lead back to the dataset, which a key would then keep alive for good.
    return (id(value.__self__), id(value.__func__)) if inspect.ismethod(value) else id(value)


def _is_frozen_dataclass(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return dataclasses.is_dataclass(value)

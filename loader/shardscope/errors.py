"""Errors that users catch.

Each takes one string, because that is how torch rebuilds a worker's exception in the parent.
"""

from shardscope_telemetry.redact import redact


class ShardscopeError(Exception):
    """Base of every error that shardscope raises."""

    def __init__(self, *args: object) -> None:
        # Done here, so that no message can show a key, or the password or signature in a URL.
        super().__init__(*(redact(each) if isinstance(each, str) else each for each in args))


class ConfigurationError(ShardscopeError):
    """An argument or setting is wrong, and no retry would help."""


class NotFoundError(ShardscopeError):
    """The object, bucket or dataset does not exist."""


class UnavailableError(ShardscopeError, OSError):
    """The store kept failing until the retry budget ran out. Code written for files catches it too."""


class CredentialsError(ShardscopeError):
    """There are no usable keys, or the store refuses them."""


class CorruptDataError(ShardscopeError):
    """The bytes are not what the format or the manifest says they should be."""


class ObjectChangedError(ShardscopeError):
    """An object was replaced after it was listed, indexed or partly read."""


class TransformError(ShardscopeError):
    """The user's transform raised. The message names the sample, and the cause is chained."""

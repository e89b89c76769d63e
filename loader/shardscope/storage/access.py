"""Keys for one request, and the store's verdict on them."""

import contextlib
from collections.abc import Iterator
from typing import Any

from shardscope.credentials.refresher import Refresher
from shardscope.errors import CredentialsError
from shardscope.storage import failures
from shardscope.storage.base import Attempt, TransientError


@contextlib.contextmanager
def authorized(refresher: Refresher | None, url: str, attempt: Attempt) -> Iterator[Any]:
    """Gives the refresher's keys or token, if any, and tells it whether the store took them."""
    keys = refresher.current(attempt.cancelled) if refresher else None
    try:
        yield keys
    except Exception as error:
        refusal = failures.translate(error, url)
        if not isinstance(refusal, failures.KeysRefusedError):
            raise
        if refresher and keys and refresher.rejected(keys, refusal.expired):
            raise TransientError("auth", str(refusal)) from None
        origin = refresher.origin() if refresher else "Check or renew them."
        raise CredentialsError(f"{refusal} {origin}") from None
    if refresher and keys:
        refresher.accepted(keys)

"""Sorts whatever an issuer raises by what can be done about it."""

import http.client
import json
import ssl
import subprocess
import traceback
from collections.abc import Iterator
from typing import Literal, NamedTuple

from shardscope.errors import ConfigurationError, CredentialsError, ShardscopeError
from shardscope_telemetry.redact import printable, redact

Kind = Literal["unavailable", "rejected", "mistake"]

# AWS answers these with a 400.
_BUSY_CODES = ("Throttling", "ThrottlingException", "RequestLimitExceeded", "IDPCommunicationError")
# Matched by name, so that no library is imported just to recognise its errors.
_NETWORK_ERRORS = {"ConnectionError", "HTTPClientError", "TransportError", "MaxRetryError", "ProtocolError"}
_NETWORK_ERRORS |= {"TimeoutError", "ClientConnectionError", "ResponseParserError"}
_LOCAL_SETUP = (FileNotFoundError, PermissionError, IsADirectoryError, ssl.SSLCertVerificationError)
_NO_ANSWER = (OSError, http.client.HTTPException, subprocess.TimeoutExpired, json.JSONDecodeError)
_BUGS = (TypeError, AttributeError, NameError, ImportError, NotImplementedError, AssertionError)
_MAX_REASON = 600


class Failure(NamedTuple):
    """A failed attempt. Only redacted text is kept: the exception and its frames may hold secrets."""

    kind: Kind
    reason: str


def kind_of_status(status: int) -> Kind:
    return "unavailable" if status >= 500 or status in (408, 429) else "rejected"


def failure_from(error: BaseException) -> Failure:
    # An unknown error counts as "rejected": it fails a start at once, but not a job that has good keys.
    kind: Kind = next((known for each in _causes(error) if (known := _kind_of(each))), "rejected")
    reason = str(error) if isinstance(error, ShardscopeError) else f"{type(error).__name__}: {error}"
    reason = printable(" ".join(redact(reason).split()))[:_MAX_REASON].rstrip(".: ")
    if kind == "mistake" and not isinstance(error, ShardscopeError):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        reason += f" (at {frame.filename}:{frame.lineno})"
    return Failure(kind, reason)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):  # a chain can be a loop
        if error is None:
            return
        yield error
        error = error.__cause__


def _kind_of(error: BaseException) -> Kind | None:
    if isinstance(error, ConfigurationError):
        return "mistake"
    if isinstance(error, CredentialsError):
        return "rejected"
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        if response.get("Error", {}).get("Code") in _BUSY_CODES:
            return "unavailable"
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:  # requests and httpx, or urllib and aiohttp
        status = getattr(response, "status_code", None) or getattr(error, "status", None)
    if isinstance(status, int) and status >= 300:
        return kind_of_status(status)
    if isinstance(error, _LOCAL_SETUP) or isinstance(getattr(error, "reason", None), _LOCAL_SETUP):
        return "rejected"
    if isinstance(error, _BUGS):
        return "mistake"
    # Before OSError, since requests reports a malformed URL as both.
    if isinstance(error, ValueError) and not isinstance(error, json.JSONDecodeError):
        return "rejected"
    if isinstance(error, _NO_ANSWER) or _NETWORK_ERRORS & {each.__name__ for each in type(error).__mro__}:
        return "unavailable"
    return None

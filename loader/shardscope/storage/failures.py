"""Foreign exceptions and HTTP statuses become ours here, once."""

import http.client
import re
import socket
import ssl
from collections.abc import Mapping

import botocore.exceptions as boto
import urllib3.exceptions as urllib3

from shardscope.errors import (
    ConfigurationError,
    CredentialsError,
    NotFoundError,
    ObjectChangedError,
    ShardscopeError,
)
from shardscope.storage.base import ThrottledError, TransientError
from shardscope.storage.rate_limits import seconds_to_wait
from shardscope_telemetry.emit import events, stages
from shardscope_telemetry.redact import public_url, redact

_EXPIRED = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
_THROTTLED = ("SlowDown", "Throttling", "ThrottlingException", "RequestLimitExceeded", "OperationTimedOut")
_WRONG_KEYS = ("SignatureDoesNotMatch", "InvalidTokenId", "InvalidAccessKeyId")
_TRUST = "the store's present certificate in AWS_CA_BUNDLE or REQUESTS_CA_BUNDLE, if that is sound"
_FIRST_ACCESS = (
    "Check the keys' permissions and the name: without list permission a missing key looks the same. "
    "A public bucket may need anonymous=True, and some need requester_pays=True."
)
_LATER_ACCESS = (
    "It was listed or indexed, so its name is right. Go by the store's words: the bucket's policy or "
    "settings, such as Requester Pays, or the keys in use may have changed."
)

# The first match wins, so the specific come before the general.
_REASONS: tuple[tuple[str, tuple[type[BaseException], ...]], ...] = (
    ("truncated", (http.client.IncompleteRead, boto.IncompleteReadError)),
    (
        "unreachable",
        (
            urllib3.ConnectTimeoutError,
            urllib3.ProxyError,
            boto.EndpointConnectionError,
            boto.ConnectTimeoutError,
            boto.ProxyConnectionError,
            ConnectionRefusedError,
            socket.gaierror,
        ),
    ),
    ("timeout", (TimeoutError, urllib3.TimeoutError, boto.ReadTimeoutError)),
    ("checksum", (boto.FlexibleChecksumError,)),
    (
        "reset",
        (OSError, http.client.HTTPException, urllib3.HTTPError, boto.HTTPClientError, boto.ConnectionError),
    ),
)
_BAD_URLS = (urllib3.LocationValueError, http.client.InvalidURL)


class DeniedError(CredentialsError):
    """The keys may be good, but not for this object. It may also just be missing."""


# Without list permission, a missing object looks like a forbidden one.
ABSENT = (NotFoundError, DeniedError)


class KeysRefusedError(CredentialsError):
    """The store does not accept these keys, though it might accept newer ones."""

    expired = False


def from_status(
    status: int, url: str, headers: Mapping[str, str], code: str = "", message: str = ""
) -> Exception:
    shown = public_url(url)
    said = redact(f"HTTP {status} {code}".strip() + (f": {message}" if message else ""))
    passing = status in (403, 429) or code in _THROTTLED or (status >= 500 and status != 501)
    if passing and (seconds := seconds_to_wait(status, headers)):
        return ThrottledError(f"{said}, with a request to wait {seconds:.0f} s", seconds, status >= 500)
    if status == 429 or code in _THROTTLED:
        return TransientError("throttled", said)
    if code == "ClientDisconnect":
        return TransientError("reset", said)
    if status == 408 or code == "RequestTimeout":
        return TransientError("timeout", said)
    if status >= 500 and status != 501:
        return TransientError("throttled" if status == 503 else "server_error", said)
    if code in ("OperationAborted", "ConditionalRequestConflict", "IncompleteBody"):
        return TransientError("server_error", said)
    if code == "RequestTimeTooSkewed":
        return ConfigurationError(
            f"The store refused the request for {shown}, because this machine's clock is wrong ({said}). "
            "Set the clock, as with NTP."
        )
    if code == "InvalidObjectState":
        return ConfigurationError(
            f"{shown} is archived, and cannot be read until it is restored ({said}). "
            "Restore it, as with `aws s3api restore-object`."
        )
    if status == 412:
        return changed(url)
    if status in (404, 410):
        what = "The bucket of " if code == "NoSuchBucket" else ""
        return NotFoundError(f"{what}{shown} does not exist ({said}). Check the name and the endpoint.")
    if url.startswith("s3://") and (code in _EXPIRED or code in _WRONG_KEYS or status == 401):
        refused = KeysRefusedError(f"The store refused the keys for {shown} ({said}).")
        refused.expired = code in _EXPIRED
        return refused
    if status in (401, 403):
        if url.startswith("s3://"):
            advice = _FIRST_ACCESS
        elif "?" in url:
            advice = "A signed URL is refused once it expires: sign it again, for longer than the job lasts."
        else:
            advice = "It may need a token, or a newer one: send that with headers=."
        return DeniedError(f"Access to {shown} was denied ({said}). {advice}")
    return ConfigurationError(f"The store refused the request for {shown} ({said}).")


def signed_out(url: str) -> CredentialsError:
    return CredentialsError(
        f"The server now sends a web page in place of {public_url(url)}, as a gateway does once a login has "
        "ended. Sign in again, and send a cookie or token with headers= that outlasts the job."
    )


def changed(url: str) -> ObjectChangedError:
    if url.startswith(("http://", "https://")):
        return ObjectChangedError(
            f"{public_url(url)} has another ETag, date or size than when it was opened. Either it was "
            "replaced, or the servers behind that address disagree, as copies with other modification times "
            "do. Leave objects as they are while a job reads them, and make all servers give one ETag."
        )
    return ObjectChangedError(
        f"{public_url(url)} was replaced after it was listed or opened. "
        "Leave objects as they are while a job reads them, and start again."
    )


def of_a_known_object(error: Exception, url: str) -> Exception:
    """The usual advice is about the name and the way of access, which were right when it was found."""
    if type(error) is DeniedError:
        return DeniedError(str(error).replace(_FIRST_ACCESS, _LATER_ACCESS))
    if type(error) is not NotFoundError:
        return error
    return NotFoundError(
        f"{public_url(url)} was there when it was listed or indexed, and does not exist now. Restore it, and "
        "look for what deletes or moves objects, such as a lifecycle rule or a clean-up job."
    )


def translate(error: Exception, url: str) -> Exception:
    """Our form of an error. One that is no failure of I/O, a bug for instance, comes back as it is."""
    if isinstance(error, ShardscopeError | TransientError):
        return error
    if isinstance(error, boto.ClientError):
        details = error.response.get("Error", {})
        code = str(details.get("Code", ""))
        headers = error.response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
        message = details.get("Message", "")
        return from_status(_status(error, code), url, headers, "" if code.isdigit() else code, message)
    cause = _innermost(error)
    said = redact(f"{type(cause).__name__}: {cause}")
    if isinstance(cause, boto.NoCredentialsError):
        return CredentialsError(f"The client has no credentials for {public_url(url)}. Give it some.")
    if isinstance(cause, ssl.SSLCertVerificationError):  # retried, since one of several servers may have it
        fact = "The store answers, but this machine does not trust its certificate."
        events.circumstance(stages.clock().dataset, "failures", fact, _TRUST, explains=True)
        said += f". It needs {_TRUST}"
    reason = next((reason for reason, kinds in _REASONS if isinstance(cause, kinds)), None)
    if isinstance(cause, _BAD_URLS) or (reason is None and isinstance(cause, boto.BotoCoreError)):
        return ConfigurationError(f"Cannot request {public_url(url)}: {said}")
    if reason is None and type(cause).__name__ == "ResponseParserError":
        reason = "truncated"  # a reply cut short; botocore raises it outside its own hierarchy
    return TransientError(reason, said) if reason else error


def status_of(error: BaseException) -> int | None:
    return (
        _status(error, str(error.response.get("Error", {}).get("Code")))
        if isinstance(error, boto.ClientError)
        else None
    )


def _status(error: boto.ClientError, code: str) -> int:
    # Errors that users' mocks raise often have a code and no status.
    by_code = {
        "NoSuch|NotFound": 404,
        "AccessDenied": 403,
        "Precondition": 412,
        "Internal": 500,
        "ServiceUn": 503,
    }
    guess = int(code) if code.isdigit() else next((s for c, s in by_code.items() if re.match(c, code)), 400)
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", guess))


def _innermost(error: BaseException) -> BaseException:
    inner = None
    if isinstance(error, urllib3.MaxRetryError):
        inner = error.reason
    elif isinstance(error, boto.ResponseStreamingError):
        inner = error.kwargs.get("error")
    elif isinstance(error, urllib3.ProtocolError) and error.args:
        inner = error.args[-1]
    return _innermost(inner) if isinstance(inner, Exception) else error

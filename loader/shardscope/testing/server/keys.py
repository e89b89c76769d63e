"""Issues expiring keys and tokens, and decides which the store accepts. Signatures are not checked."""

import enum
import json
import secrets
import threading
import time
from datetime import UTC, datetime

from shardscope.testing.server.state import State
from shardscope.testing.server.wire import Connection, Request

_DEFAULT_LIFETIME = 3600


class Verdict(enum.Enum):
    """Why a request is refused."""

    unsigned = "This bucket does not take unsigned requests."
    expired = "The token has expired."
    unknown = "This access key was never issued."


class Keys:
    def __init__(self, state: State) -> None:
        self._state = state
        self._expiries: dict[str, float] = {}
        self._callers = 0
        self._lock = threading.Lock()

    def verdict(self, key: str | None) -> Verdict | None:
        faults = self._state.faults
        if key is None:
            if faults.private or faults.requester_pays or faults.key_lifetime:
                return Verdict.unsigned
        elif key in self._expiries:
            if time.time() >= self._expiries[key]:
                return Verdict.expired
        elif faults.key_lifetime:
            return Verdict.unknown
        return None

    def revoke(self) -> None:
        with self._lock:
            self._expiries = dict.fromkeys(self._expiries, 0.0)

    def serve(self, connection: Connection, request: Request) -> None:
        faults = self._state.faults
        self._state.add("issuer_calls")
        with self._lock:
            self._callers += 1
            crowded = self._callers > (faults.issuer_max_concurrent or self._callers)
        try:
            if not crowded:
                time.sleep(faults.issuer_latency)
        finally:
            with self._lock:
                self._callers -= 1
        if faults.issuer == "up" and not crowded:
            connection.respond(
                200,
                self._issue(faults.key_lifetime or _DEFAULT_LIFETIME, request),
                {"Content-Type": "application/json"},
            )
            return
        self._state.add("issuer_failures")
        if faults.issuer == "hang":
            connection.hang()
        connection.respond(403 if faults.issuer == "reject" else 503, b"No keys.")

    def _issue(self, lifetime: float, request: Request) -> bytes:
        """Keys for AWS, or at /token what Google's token service and Azure's managed identity give."""
        key = "ASIA" + secrets.token_hex(8).upper()
        expiry = time.time() + lifetime
        with self._lock:
            self._expiries[key] = expiry
        self._state.add("keys_issued")
        if request.path == "/token":
            life = {"expires_in": int(lifetime), "expires_on": int(expiry)}
            return json.dumps({"access_token": key, "token_type": "Bearer", **life}).encode()
        reply = {
            "AccessKeyId": key,
            "SecretAccessKey": "issued-secret-" + secrets.token_hex(12),
            "Token": "issued-token-" + secrets.token_hex(12),
            "Expiration": datetime.fromtimestamp(expiry, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        return json.dumps(reply).encode()

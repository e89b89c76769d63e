"""What a fault store reports about itself."""

from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class Counts:
    """Totals since the store started. `later - earlier` gives an interval."""

    requests: int = 0  # to the store, whatever came of them; the issuer's are counted apart
    gets: int = 0
    heads: int = 0
    lists: int = 0
    puts: int = 0  # whole objects and parts
    deletes: int = 0
    bytes_sent: int = 0  # of objects, without headers, listings or error documents
    bytes_received: int = 0
    resets: int = 0
    truncations: int = 0
    stalls: int = 0  # hangs included
    slowdowns: int = 0
    throttles: int = 0
    errors: int = 0  # scripted statuses
    corruptions: int = 0
    rejected: int = 0  # requests with missing, unknown or expired keys
    keys_issued: int = 0
    issuer_calls: int = 0
    issuer_failures: int = 0
    connections: int = 0
    open_connections: int = 0
    resolves: int = 0  # requests to the hub for a file's signed URL

    def __sub__(self, earlier: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))


@dataclass
class LoggedRequest:
    method: str
    url: str  # s3://bucket/key, or s3://bucket/ for a listing; likewise for gs://, az:// and hf://
    query: dict[str, str]
    headers: dict[str, str]  # lower-cased names; all but Authorization
    range: str | None  # the Range header as sent
    access_key: str | None  # None for an unsigned request
    time: float  # of arrival, as time.time()
    status: int | None = None  # None until headers are sent
    bytes_sent: int = 0
    fault: str | int | None = None

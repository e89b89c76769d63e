"""The pages of a listing put together, from a store that may repeat itself."""

from shardscope.errors import CorruptDataError
from shardscope.storage.base import ObjectInfo
from shardscope_telemetry.redact import public_url

_MAX_REPEATED_PAGES = 3
_MAX_EMPTY_PAGES = 1000  # S3 gives empty pages where many objects were deleted


class Listing:
    def __init__(self, prefix: str) -> None:
        self.token: str | None = None  # for the next page
        self.is_complete = False
        self._prefix = prefix
        self._found: dict[str, ObjectInfo] = {}
        self._tokens: set[str] = set()
        self._repeated = self._empty = 0  # pages since the last that had something new

    def add(self, page: list[ObjectInfo], token: str | None) -> None:
        before = len(self._found)
        self._found.update((info.url, info) for info in page)
        if len(self._found) > before:
            self._repeated = self._empty = 0
        elif page:
            self._repeated += 1
        else:
            self._empty += 1
        if token is None:
            self.is_complete = True
            return
        if token in self._tokens or self._repeated >= _MAX_REPEATED_PAGES or self._empty >= _MAX_EMPTY_PAGES:
            raise CorruptDataError(
                f"The listing of {public_url(self._prefix)} does not end: after {len(self._found):,} "
                "objects, the store repeats its continuation token or gives nothing new. "
                "Check the endpoint, and that any proxy on the way passes on the query of a request."
            )
        self._tokens.add(token)
        self.token = token

    def objects(self) -> list[ObjectInfo]:
        """Sorted, and without those outside the prefix, which a store that lists only folders gives too."""
        return [self._found[url] for url in sorted(self._found) if url.startswith(self._prefix)]

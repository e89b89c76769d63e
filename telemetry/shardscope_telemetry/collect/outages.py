"""Tells a store that is out from one that fails some requests. Pure: the caller has the clock."""

from collections import deque

_RECENT_SECONDS = 30.0
_LEAST_FAILURES, _LEAST_SHARE = 2, 0.3
_LEAST_SECONDS = 1.0


class Outages:
    """Of one source."""

    def __init__(self) -> None:
        self.bytes_at = 0.0  # when it last sent some
        self._failures: deque[tuple[float, int]] = deque()  # the recent ones: when, and how many
        self._was_out = False  # and nothing has failed since it came back

    def take(self, at: float, failures: int, has_bytes: bool) -> None:
        if has_bytes:
            self._was_out = self._is_out(at) or (self._was_out and not failures)
            self.bytes_at = at
        if failures:
            self._failures.append((at, failures))
            while (
                self._failures[0][0] < min(at - _RECENT_SECONDS, self.bytes_at) or len(self._failures) > 256
            ):
                self._failures.popleft()

    def explains_pauses(self, now: float) -> bool:
        """Reads go on pausing for a while after the store is back."""
        return self._was_out or self._is_out(now)

    def _is_out(self, now: float) -> bool:
        """Where only some requests fail, the unluckiest fail on alone, but most failures came before."""
        since = [each for each in self._failures if each[0] >= self.bytes_at]
        count, recent = (sum(failures for _, failures in each) for each in (since, self._failures))
        is_lasting = len(since) > 1 and now - since[0][0] >= _LEAST_SECONDS
        return is_lasting and count >= max(_LEAST_FAILURES, _LEAST_SHARE * recent)

"""A range of one version of one object, read across as many connections as it takes."""

import time
from typing import NoReturn

from shardscope.storage import failures
from shardscope.storage.base import Attempt, Body, ObjectInfo, Readable, Response, TransientError
from shardscope.stream import encodings, tuning
from shardscope.stream.operation import Cancellation, Operation, Policy
from shardscope_telemetry import catalogue
from shardscope_telemetry.emit import events, stages

_TELLING_BYTES = 256 << 10  # fewer say more about latency than about rate
_REPORT_BYTES = 4 << 20
_COUNT_SECONDS = 0.5


class Transfer(Operation):
    """`info` is what is known of the object; the first answer fills in the rest, and pins it."""

    def __init__(
        self,
        policy: Policy,
        store: Readable,
        info: ObjectInfo,
        start: int = 0,
        end: int | None = None,
        cancellation: Cancellation | None = None,
        namespace: str | None = None,
    ) -> None:
        super().__init__(policy, "get", info.url, cancellation, start, namespace)
        self.encoding: str | None = None  # of the bytes, once the store has answered
        self._store = store
        self._length_unstated = False
        self._start = start
        self._asked_end = end
        self._learn(info)
        self._body: Body | None = None
        self._busy_seconds = 0.0
        self._reported = (start, 0.0)  # the offset up to which the rate is reported, and when
        self._counted = start  # and that up to which bytes are counted
        self._count_at = self._latency = 0.0

    def readinto(self, view: memoryview) -> int:
        """Fill the view, unless the range ends first."""
        if self.finished and not self._complete():
            raise ValueError("This transfer has failed or was closed.")  # never to be taken for its end
        first, began = self.offset, time.monotonic()
        try:
            with stages.timed("body", self.policy.dataset, self.url):
                while self.offset - first < len(view) and not self._complete():
                    try:
                        self._receive(view[self.offset - first :])
                    except Exception as error:
                        self.recover(error)
        except BaseException:
            self.close()
            raise
        self._busy_seconds += time.monotonic() - began
        if self._complete():
            self.close()
        return self.offset - first

    def close(self) -> None:
        count = self.offset - self._start
        if not self.finished and count >= _TELLING_BYTES and self._busy_seconds:
            events.add(catalogue.STREAM_THROUGHPUT, count / self._busy_seconds, dataset=self.policy.dataset)
        is_complete = self._complete()
        if is_complete and (attempt := self.attempt):
            body = time.monotonic() - attempt.sent_at - self._latency
            self.pace.seen = tuning.after_answer(
                self.pace.seen, attempt.sent_at, self._latency, attempt.received, body
            )
        self.finish("ok" if is_complete else "cancelled")

    def _fail(self, error: Exception) -> NoReturn:
        super()._fail(error if self.info.size is None else failures.of_a_known_object(error, self.url))

    def _learn(self, info: ObjectInfo) -> None:
        asked, size = self._asked_end, info.size
        self.info = info
        self.end = asked if size is None else size if asked is None else min(asked, size)

    def _complete(self) -> bool:
        return self.end is not None and self.offset >= self.end

    def _connect(self) -> tuple[Attempt, Body]:
        with stages.timed(self.asking):
            attempt, known = self.begin(), self.info
            response = self._open(attempt)
        latency = self._latency = time.monotonic() - attempt.sent_at
        self.pace.latencies.append(latency)
        events.add(catalogue.FIRST_BYTE, latency, dataset=self.policy.dataset)

        self.encoding = response.encoding
        self._length_unstated = response.size is None and not response.ranged
        encodings.check(known, response, self.policy.accepted_encodings)
        for before, now in ((known.version, response.version), (known.size, response.size)):
            if before is not None and now is not None and before != now:
                raise failures.changed(self.url)
        size = response.size if known.size is None else known.size
        self._learn(ObjectInfo(self.url, size, known.version or response.version, response.ranged))
        if response.start > self.offset:
            raise TransientError("server_error", f"asked for byte {self.offset}, and got {response.start}")
        end = self.end
        attempt.expected = None if end is None else end - response.start

        if response.start < self.offset:  # the server ignored Range
            self._pass_over(self.offset - response.start, response.body, attempt)
        attempt.waiting = False
        self._reported = (self.offset, time.monotonic())
        self._count_at = self._reported[1] + _COUNT_SECONDS
        return attempt, response.body

    def _pass_over(self, unwanted: int, body: Body, attempt: Attempt) -> None:
        scratch = memoryview(bytearray(min(unwanted, 1 << 20)))
        while unwanted and not self._complete():
            count = body.readinto(scratch[:unwanted])
            if not count:
                raise TransientError("truncated", "the body ended before the range began")
            events.add(catalogue.READ_BYTES, count, dataset=self.policy.dataset, source="store")
            attempt.received += count
            unwanted -= count

    def _open(self, attempt: Attempt) -> Response:
        """Ask for the form of the object whose size is known.

        GCS unpacks an object with Content-Encoding: gzip unless the request accepts gzip, yet lists its
        packed size. We cannot always accept gzip, since other servers would then pack on the way.
        """
        size, packed = self.info.size, self.policy.sized_packed.get(self.url)
        response = self._request(attempt, accepts_gzip=bool(packed) and size is not None)
        if packed is not None or response.ranged or response.encoding or size in (None, response.size):
            return response
        response = self._request(attempt, accepts_gzip=True)
        packed = self.policy.sized_packed[self.url] = bool(response.encoding) and response.size == size
        return response if packed or not response.encoding else self._request(attempt, accepts_gzip=False)

    def _request(self, attempt: Attempt, accepts_gzip: bool) -> Response:
        self._close_body()
        attempt.accepts_gzip = accepts_gzip
        response = self._store.get(self.url, self.offset, self._asked_end, self.info.version, attempt)
        self._body = response.body
        return response

    def _receive(self, view: memoryview) -> None:
        attempt, body = (self.attempt, self._body) if self.attempt and self._body else self._connect()
        end = self.end
        if end is not None:
            view = view[: max(end - self.offset, 0)]
        attempt.waiting = True
        while view:
            count = 0 if attempt.aborted else body.readinto(view)
            if not count:
                if self.info.size is not None or attempt.aborted:
                    raise TransientError("truncated", "the body ended early")
                self._learn(self.info._replace(size=self.offset))  # it was not known until now
                self._length_unstated = False
                break
            attempt.received += count
            self.offset += count
            view = view[count:]
            if time.monotonic() >= self._count_at:  # a slow store takes long to fill a view
                self._count()
        if (
            self._length_unstated
            and self.offset == self.info.size
            and body.readinto(memoryview(bytearray(1)))
        ):
            raise encodings.longer_than_listed(self.info)
        attempt.waiting = False
        if self.offset - self._reported[0] >= _REPORT_BYTES or time.monotonic() - self._reported[1] >= 1:
            self._report()

    def _count(self) -> None:
        count, self._counted = self.offset - self._counted, self.offset
        self._count_at = time.monotonic() + _COUNT_SECONDS
        if count:
            events.add(catalogue.READ_BYTES, count, dataset=self.policy.dataset, source="store")

    def _report(self) -> None:
        self._count()
        (offset, since), now = self._reported, time.monotonic()
        count = self.offset - offset
        self._reported = (self.offset, now)
        if not count:
            return
        too_slow = self.attempt is not None and self.attempt.aborted == "slow"
        if count >= _TELLING_BYTES or now - since >= 1 or too_slow:
            # By the wall clock, pauses and all: too low a standard is harmless, and too high a one is not.
            rate = count / max(now - since, 1e-6)
            self.pace.rates.append(rate)
            if self.replaced_at_rate is not None:
                self.pace.judge_reconnect(self.replaced_at_rate, rate)
                self.replaced_at_rate = None

    def summary(self) -> dict[str, int]:
        return {"bytes": self.offset - self._start}

    def end_attempt(self) -> None:
        self._report()
        self._close_body()
        super().end_attempt()

    def _close_body(self) -> None:
        if self._body:
            self._body.close()
            self._body = None

"""What the rank asks of an output."""

from typing import TYPE_CHECKING

from shardscope_telemetry.emit.recorder import Report

if TYPE_CHECKING:
    from shardscope_telemetry.collect.rank import Rank


class Output:
    """The rank calls these one at a time, from its own thread, so none may block for long.

    An exception is counted as a drop of `signal`, and goes no further.
    """

    signal = "spans"

    def __init__(self, rank: "Rank") -> None:
        self.rank = rank

    def configure(self) -> None:
        """Called after opening, and again whenever the rank's settings or its place in the job change."""

    def receive(self, report: Report) -> None:
        """Spans and notes from one process."""

    def tick(self) -> None:
        """Called a few times a second."""

    def close(self) -> None:
        """The process is exiting."""

    def abandon(self) -> None:
        """In a forked child: close inherited descriptors, without locks or goodbyes."""

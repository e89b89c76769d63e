"""The figures that go to a trainer's loggers."""

from shardscope_telemetry.stats import stats


class Figures:
    def __init__(self) -> None:
        self._logged = stats()

    def take(self) -> dict[str, float]:
        """Each total of `stats()`, and the rates since the last call."""
        totals = stats()
        interval, self._logged = totals - self._logged, totals
        figures = totals.as_dict() | {
            "MBps": interval.bytes_read / 1e6 / max(interval.seconds, 1e-6),
            "waiting_share": interval.wait_seconds / max(interval.wait_seconds + interval.step_seconds, 1e-6),
        }
        return {f"shardscope/{name}": value for name, value in figures.items()}

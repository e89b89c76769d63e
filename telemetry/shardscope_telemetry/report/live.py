"""A running rank's own report. It is imported when someone first looks."""

from importlib import resources

from shardscope_telemetry.record import RankRecord
from shardscope_telemetry.report.account import live_account
from shardscope_telemetry.report.page import page
from shardscope_telemetry.steps import JobLoss

_SCRIPT = resources.files(__package__).joinpath("templates/refresh.js").read_text(encoding="utf-8")


def live_page(record: RankRecord, job: JobLoss | None) -> str:
    return page(live_account(record, job), _SCRIPT)

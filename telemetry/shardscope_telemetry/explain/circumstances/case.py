"""What each check is given, and what it gives."""

from collections.abc import Iterator
from typing import NamedTuple

from shardscope_telemetry.explain.facts import Facts
from shardscope_telemetry.ledger import Ledger
from shardscope_telemetry.loaders import LoaderSettings
from shardscope_telemetry.vitals import Readings

MUCH = 0.3  # of the samples, requests or bytes


class Case(NamedTuple):
    cause: str
    activity: str  # of the cause's largest part
    source: str  # and its dataset
    basis: Ledger  # of the time that the verdict is on
    readings: Readings  # of that
    whole: Ledger
    facts: Facts
    setup: LoaderSettings  # for another library's loader, the defaults, which no check finds fault with


class Circumstance(NamedTuple):
    fact: str
    change: str = ""
    explains: bool = False  # the cause, so that the usual advice for it would mislead


Found = Iterator[Circumstance]

"""Sampled lines of code, added up and put in words."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from shardscope_telemetry.findings import OTHER_LINES, Finding, ranked


def by_line(sampled: Iterable[Finding]) -> list[Finding]:
    """One for each line, the greatest first, with the calls below it if they hold most of its time."""
    groups = defaultdict[str, list[Finding]](list)  # two loaders, or the sources of a mix, may share code
    for each in ranked(sampled):
        groups[each.line].append(each)
    found = []
    for line, own in groups.items():
        seconds, below = sum(each.value for each in own), own[0].within
        is_most = below and 2 * sum(each.value for each in own if each.within == below) > seconds
        told = f"{line}, mostly in {below}" if is_most else line
        found.append(own[0]._replace(value=seconds, line=told, within=""))
    return sorted(found, key=lambda each: (each.line == OTHER_LINES, -each.value))


def shares(sampled: Sequence[Finding], seconds: float = 0.0) -> str:
    """The few greatest lines, each with its share of `seconds` or else of them all."""
    seconds = seconds or sum(each.value for each in sampled)
    named = [each for each in by_line(sampled) if each.line != OTHER_LINES and each.value > 0]
    shown = [each for each in named[:3] if each.value > seconds / 10] or named[:1]
    return "; ".join(f"{each.line} ({each.value / seconds:.0%})" for each in shown)

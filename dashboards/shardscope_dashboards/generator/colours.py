"""Red means trouble, orange a warning, and grey that there is no data."""

import itertools
from collections.abc import Iterable, Mapping

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import dashboard as model

from shardscope_dashboards.generator import thresholds as t

GREY = "#8e8e8e"

# The colour from each value upwards; None is the lowest.
Scale = Mapping[float | None, str]
PLAIN: Scale = {None: "light-blue"}
ANY_IS_NOTABLE: Scale = {None: "green", 1: "orange"}
ANY_IS_BAD: Scale = {None: "green", 1: "red"}
LOSING: Scale = {None: "green", t.NOTICEABLE_LOSS: "orange", t.STARVED_LOSS: "red"}
BLOCKED: Scale = {None: "green", t.LONG_WAIT: "orange", t.NO_PROGRESS: "red"}
RETRYING: Scale = {None: "green", t.RETRY_SHARE: "red"}
EXPIRED: Scale = {None: "red", 0: "light-blue"}  # healthy keys of a short life are always close to their end

# Label values whose colour says something.
_MEANINGS = {
    **dict.fromkeys(("ok", "hit", "completed"), "green"),
    **dict.fromkeys(("failed", "corrupt", "expired", "unavailable", "rejected", "outage", "hang"), "red"),
    **dict.fromkeys(("retried", "throttled", "worker_died"), "orange"),
}
_NEUTRAL = (
    *("#5794f2", "#b877d9", "#3fc5c0", "#fade2a", "#f7a8d8", "#8ab8ff", "#8f3bb8", "#b5cc4a"),
    *("#1f60c4", "#a3785a", "#deb6f2", "#1d8a86", "#fff3a3", "#d45fb0", "#7b6cf0", "#b3ecf5", "#8a8a2e"),
    *("#e0c9a6", "#5b4a9e", "#0aa1dd", "#9fe3c0", "#c9a400", "#7a3b69", "#2f7fa8", "#c7b8ff", "#d9e88f"),
    *("#6ad1ff", "#a64d8c", "#4a6b8a", "#e8d96a", "#00c2a0", "#9a7fd1", "#c7a1b5", "#35568f"),
)


def of_series(names: Iterable[str]) -> dict[str, str]:
    """Left to itself, Grafana deals colours by position: they move as series come, and the fifth is red."""
    neutral = itertools.cycle(_NEUTRAL)
    return {name: _MEANINGS.get(name) or next(neutral) for name in names}


def steps(scale: Scale) -> dashboard.ThresholdsConfig:
    found = [model.Threshold(value=value, color=colour) for value, colour in scale.items()]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(found)


def fixed(colour: str) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": colour})]


def grey_without_data() -> model.SpecialValueMap:
    """Or Grafana gives the text for no data the colour of the lowest threshold."""
    result = model.ValueMappingResult(color=GREY)
    return model.SpecialValueMap(
        model.DashboardSpecialValueMapOptions(model.SpecialValueMatch.NULL_AND_NAN, result)
    )

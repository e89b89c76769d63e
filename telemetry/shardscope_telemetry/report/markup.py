"""Values as a page shows them. Users' text is escaped, so it stays text."""

import jinja2

from shardscope_telemetry.redact import printable


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(size=size, duration=duration, whole="{:,.0f}".format, percent="{:.0%}".format)
    return environment.get_template(template).render(values)


def _shown(value: object) -> object:
    if hasattr(value, "__html__"):  # what a macro made
        return value
    return f"{value:.1f}" if isinstance(value, float) else printable(str(value))


def size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:,.0f} B"


def duration(seconds: float) -> str:
    for unit, scale, least in (("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1)):
        if seconds >= least:
            return f"{seconds / scale:,.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"

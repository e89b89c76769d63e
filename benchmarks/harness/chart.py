"""An SVG with a panel of bars for each scenario that the peers ran in."""

from html import escape

from benchmarks.harness.model import ALL_PEERS

_WIDTH, _LABELS, _BARS, _ROW = 880, 250, 500, 22
_OURS, _PEER, _BOUND = "#1f6feb", "#8c959f", "#d0d7de"


def svg(scenarios, results):
    shapes = [_text(16, 24, "Samples a second: the median, and a line from the slowest run to the fastest")]
    y = 36
    for scenario in scenarios:
        runs = results.of(scenario)
        entrants = [entrant for entrant in scenario.entrants if runs.of(entrant.label)]
        if not any(entrant.loader in ALL_PEERS for entrant in entrants):
            continue
        y += _ROW
        shapes.append(_text(16, y, scenario.title, 'font-weight="bold"'))
        finished = [entrant for entrant in entrants if not runs.failure(entrant.label)]
        finished.sort(key=lambda entrant: -runs.median(entrant.label))
        scale = _BARS / max((max(runs.values(entrant.label)) for entrant in finished), default=1)
        for entrant in [*finished, *(entrant for entrant in entrants if entrant not in finished)]:
            y += _ROW
            shapes.append(_text(_LABELS - 8, y, entrant.label, 'text-anchor="end"'))
            if entrant in finished:
                shapes += _bar(entrant, runs, scale, y)
            else:
                shapes.append(_text(_LABELS, y, runs.failure(entrant.label), 'fill="#cf222e"'))
        y += _ROW // 2
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 8}" '
            f'viewBox="0 0 {_WIDTH} {y + 8}" font-family="sans-serif" font-size="13" fill="#1f2328">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _bar(entrant, runs, scale, y):
    colour = _OURS if entrant.loader == "shardscope" else _PEER if entrant.loader in ALL_PEERS else _BOUND
    median, speeds = runs.median(entrant.label), runs.values(entrant.label)
    low, high = _LABELS + min(speeds) * scale, _LABELS + max(speeds) * scale
    return [
        f'<rect x="{_LABELS}" y="{y - 12}" width="{median * scale:.1f}" height="16" fill="{colour}"/>',
        f'<path d="M{low:.1f} {y - 4}H{high:.1f}" stroke="#1f2328"/>',
        _text(high + 6, y, f"{median:,.0f}"),
    ]


def _text(x, y, words, attributes=""):
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(words)}</text>'

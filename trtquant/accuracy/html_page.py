"""Renders a check's result as one self-contained HTML page, with no scripts and no external files."""

import math
from collections.abc import Iterable, Sequence
from html import escape

from trtquant.accuracy.result_rows import OUTPUT_COLUMNS, LayerCheck, OutputCheck, number, output_cells
from trtquant.core.wording import printable

_STYLE = """
:root { color-scheme: light dark; --ok: #3274b5; --bad: #d23b2f; --size: #8494a4; --line: #8884 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0 } h1.failed, .failed td { color: var(--bad) }
li, td.name { overflow-wrap: anywhere } td.name { min-width: 12rem }
.scroll { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2rem .6rem .2rem 0; border-bottom: 1px solid var(--line) }
td:not(.name), th { white-space: nowrap } th { vertical-align: bottom }
svg { display: block; width: 100%; min-width: 13rem; height: 16px; overflow: visible }
text { fill: currentColor; font-size: 11px; font-weight: normal }
.error { fill: var(--ok) } .failed .error { fill: var(--bad) } .size { fill: var(--size) }
.limit { stroke: CanvasText; stroke-width: 2 } .grid { stroke: var(--line) }
td.chart, th.chart { width: 26%; padding-right: 1.5rem }
"""
_LEAST_POWER, _SHOWN_FAILURES = -6, 20


def render(
    heading: Sequence[str],
    failures: Sequence[str],
    notes: Sequence[str],
    cost: Sequence[str],
    outputs: Sequence[OutputCheck],
    layers: Sequence[LayerCheck],
) -> str:
    verdict, hidden = "Failed" if failures else "Passed", len(failures) - _SHOWN_FAILURES
    shown = [*failures[:_SHOWN_FAILURES], *([f"and {hidden} more"] if hidden > 0 else [])]
    rows = (_row(output_cells(row), row.passed) for row in outputs)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>trtquant check: {verdict.lower()}</title><style>{_STYLE}</style></head><body>
<h1 class="{verdict.lower()}">{verdict}</h1>
{"".join(f"<p>{_text(line)}</p>" for line in cost)}
<p>{_text(" ".join(heading))}.</p>
{_list(shown)}{_list(notes)}
<h2>Outputs</h2>
{_table("".join(f"<th>{name}</th>" for name in OUTPUT_COLUMNS), rows)}
<h2>Layers</h2>
{_layers(layers) if layers else "<p>No layer was compared.</p>"}
</body></html>
"""


def _layers(layers: Sequence[LayerCheck]) -> str:
    """The table of layers, with a bar for each layer's error on a log scale and another for its size."""
    values = [value for row in layers for value in (row.relative_l2, row.limit) if value]
    high = math.floor(math.log10(max(values, default=1))) + 1
    low = min(high - 2, max(_LEAST_POWER, math.ceil(math.log10(min(values, default=1))) - 1))
    largest = max(row.bytes for row in layers) or 1

    def place(value: float) -> str:
        return f"{max(0.0, (math.log10(value) - low) / (high - low)) if value else 0:.2%}"

    powers = [10.0**power for power in range(low, high + 1, math.ceil((high - low) / 6))]
    axis = "".join(f'<text x="{place(p)}" y="12" text-anchor="middle">{p:g}</text>' for p in powers)
    grid = "".join(_line("grid", place(power)) for power in powers)
    rows = []
    for row in layers:
        error = _bar("error", "100%" if row.problem else place(row.relative_l2 or 0))
        chart = _chart(f"{grid}{error}{_line('limit', place(row.limit))}", f"limit {number(row.limit)}")
        size = _chart(_bar("size", f"{row.bytes / largest:.2%}"), f"{row.bytes} bytes")
        cells = row.name, row.format, number(row.relative_l2) + ("" if row.passed else " FAILED")
        rows.append(_row(cells, row.passed, f"{chart}<td>{_bytes(row.bytes)}</td>{size}"))
    header = (
        f'<th>layer</th><th>format</th><th>relative L2</th><th class="chart"><svg>{axis}</svg></th>'
        '<th>packed size</th><th class="chart"></th>'
    )
    legend = "Each layer ran on the reference's input. Errors are on a log scale, and a line marks the limit."
    notes = (f"{row.name}: {row.note}" for row in layers if row.note)
    return f"<p>{legend} The worst layers come first.</p>{_table(header, rows)}{_list(notes)}"


def _chart(shapes: str, title: str) -> str:
    return f'<td class="chart"><svg role="img"><title>{title}</title>{shapes}</svg></td>'


def _bar(kind: str, width: str) -> str:
    return f'<rect class="{kind}" y="3" height="10" width="{width}"/>'


def _line(kind: str, x: str) -> str:
    return f'<line class="{kind}" x1="{x}" x2="{x}" y2="16"/>'


def _row(cells: Sequence[str], passed: bool, rest: str = "") -> str:
    name, *others = map(_text, cells)
    middle = "".join(f"<td>{cell}</td>" for cell in others)
    return f'<tr class="{"passed" if passed else "failed"}"><td class="name">{name}</td>{middle}{rest}</tr>\n'


def _table(header: str, rows: Iterable[str]) -> str:
    return f'<div class="scroll"><table><tr>{header}</tr>\n{"".join(rows)}</table></div>'


def _list(lines: Iterable[str]) -> str:
    items = "".join(f"<li>{_text(line)}</li>" for line in lines)
    return f"<ul>{items}</ul>" if items else ""


def _bytes(count: int) -> str:
    return "-" if not count else f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _text(text: str) -> str:
    return escape(printable(text))

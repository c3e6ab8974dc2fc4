"""A report as plain text."""

import textwrap
from collections.abc import Callable, Iterator

from shardwise._utils.units import duration, format_bytes, printable
from shardwise.planner.display import tables
from shardwise.planner.display.tables import Table
from shardwise.planner.report import Report

_WIDTH = 100


def text_of(report: Report, strong: Callable[[str], str] = str) -> str:
    """`strong` is given the lines that should stand out."""
    parts = [tables.choices, tables.layouts, tables.collectives, tables.time, tables.memory, tables.solver]
    if report.ranking:
        parts.insert(0, tables.ranking)
    predicted = report.plan.predicted
    assert predicted
    # The verdict comes last, where a terminal leaves it in view.
    verdict = (
        f"Predicted on {report.plan.mesh}: {duration(predicted.step_seconds)} a step, and "
        f"{format_bytes(predicted.peak_bytes)} of {format_bytes(report.budget)} on the fullest rank."
    )
    title = printable(f"{report.title}: {tables.subject(report)}")
    sections = ("\n".join(_lines(part(report), strong)) for part in parts)
    return "\n\n".join([strong(title), *sections, strong(verdict)])


def _lines(table: Table, strong: Callable[[str], str]) -> Iterator[str]:
    yield strong(table.title)
    header = [table.header] if table.header and table.rows else []
    rows = [list(map(printable, row)) for row in (*header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for index, row in enumerate(rows, -len(header)):
        cells = (
            cell.rjust(width) if at in table.numeric else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        line = f"  {'  '.join(cells)}".rstrip()
        if table.header:
            yield strong(line) if index in table.totals else line
        else:
            yield _wrapped(line, hanging=widths[0] + 4)
    if table.notes:
        yield _wrapped(f"  {printable(' '.join(table.notes))}", hanging=2)


def _wrapped(line: str, hanging: int) -> str:
    return textwrap.fill(
        line, _WIDTH, subsequent_indent=" " * hanging, break_long_words=False, break_on_hyphens=False
    )

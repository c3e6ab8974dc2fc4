"""A report as one page of HTML."""

from collections.abc import Callable, Iterable, Sequence
from importlib import resources

from shardwise._words import duration
from shardwise.cost import format_bytes
from shardwise.plan import stage_mesh
from shardwise.planner.display import charts, tables
from shardwise.planner.display.markup import Markup, tag
from shardwise.planner.display.tables import Row, Table
from shardwise.planner.report import Report

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_FIRST_MESHES = 10


def page_of(report: Report) -> str:
    style = Markup(resources.files(__package__).joinpath("page.css").read_text("utf-8"))
    head = tag("head", _HEAD, tag("title", f"{report.title} on {report.plan.mesh}"), tag("style", style))
    header = tag("header", tag("h1", report.title), tag("p", tables.subject(report)), _headlines(report))
    sections = [
        _section(tables.choices(report)),
        _section(tables.solver(report)),
        *_comparisons(report),
        *_pictures(report),
        _layouts(report),
        _section(tables.collectives(report), wide=True),
        *([_ranking(report)] if report.ranking else []),
    ]
    footer = tag("footer", "Planned by Shardwise. Every figure is its cost model's, and none was measured.")
    body = tag("body", header, tag("main", *sections), footer)
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _headlines(report: Report) -> Markup:
    predicted, solver = report.plan.predicted, report.plan.solver
    assert predicted
    assert solver
    fitting = {name: p.step_seconds for name, p in report.presets.items() if p.peak_bytes <= report.budget}
    rival = min(fitting, key=fitting.__getitem__, default=None)
    figures = [
        (duration(predicted.step_seconds), "a step"),
        (format_bytes(predicted.peak_bytes), f"at the peak, of {format_bytes(report.budget)}"),
        (f"{fitting[rival] / predicted.step_seconds:,.2f}×", f"as fast as {rival}, the best preset")
        if rival
        else ("No preset", "fits on this mesh"),
        (f"{solver.gap:.2%}", f"above the bound of the {solver.scope} problem"),
    ]
    return tag("ul", *(tag("li", tag("b", figure), words) for figure, words in figures), class_="headlines")


def _comparisons(report: Report) -> list[Markup]:
    found = tables.predictions(report)
    time = charts.bars({name: each.seconds for name, each in found.items()}, duration)
    memory = charts.bars({name: each.bytes for name, each in found.items()}, format_bytes, report.budget)

    def cell(row: Row, at: int) -> Markup:
        if at == 0 and row[0] in (*found["this plan"].seconds, *found["this plan"].bytes):
            return _key(row[0])
        return tag("span", row[at], class_="warn" * (row[at] == "does not fit"))

    return [
        _section(tables.time(report), time, cell=cell),
        _section(tables.memory(report), memory, cell=cell),
    ]


def _pictures(report: Report) -> list[Markup]:
    timeline, found = report.memory_timeline, tables.predictions(report)
    pictures = [
        tag(
            "section",
            tag("h2", "Memory through a step"),
            charts.memory_timeline(timeline, report.budget),
            _legend(kind for kind, sizes in timeline.items() if any(sizes)),
        ),
        tag(
            "section",
            tag("h2", "Time against memory"),
            charts.frontier(report.frontier, found, report.budget),
            _notes(["The line joins the quickest plans found on this mesh for each amount of memory."]),
        ),
    ]
    if report.plan.cuts:
        kinds = sorted({timed.action.kind for rank in report.schedule for timed in rank})
        notes = ["Numbers are micro-batches. Gaps are the bubble, and at the end, the optimizer's step."]
        if len(report.plan.cuts) >= report.plan.pipeline_ranks:
            notes.append("A rank's later stages are paler.")
        chart = charts.schedule(report.schedule, found["this plan"].step_seconds)
        parts = (chart, _legend(kind.name.lower() for kind in kinds), _notes(notes))
        pictures.append(tag("section", tag("h2", f"Schedule: {report.plan.schedule}"), *parts, class_="wide"))
    return pictures


def _layouts(report: Report) -> Markup:
    axes = stage_mesh(report.plan.mesh).names

    def cell(row: Row, at: int) -> Markup:
        if not 2 <= at < 2 + len(axes):
            return tag("span" if at else "code", row[at])
        stage, _, sharded = row[2 + len(axes)].partition(" on ")
        is_gathered = stage == "ZeRO-3" and axes[at - 2] in sharded.split(",")
        kind = "stored" if is_gathered else {"R": "whole", "S0": "rows"}.get(row[at][:2], "other")
        return tag("span", row[at], class_=f"chip {kind}")

    return _section(tables.layouts(report), cell=cell, wide=True)


def _ranking(report: Report) -> Markup:
    table = tables.ranking(report)
    parts = [tag("h2", table.title), _table(table._replace(rows=table.rows[:_FIRST_MESHES]))]
    if rest := table.rows[_FIRST_MESHES:]:
        more = _table(table._replace(rows=rest, totals=()))
        parts.append(tag("details", tag("summary", f"{len(rest)} more"), more))
    return tag("section", *parts, _notes(table.notes), class_="wide")


def _plain(row: Row, at: int) -> str:
    return row[at]


def _section(
    table: Table, *above: Markup, cell: Callable[[Row, int], str] = _plain, wide: bool = False
) -> Markup:
    parts = (tag("h2", table.title), *above, _table(table, cell), _notes(table.notes))
    return tag("section", *parts, class_="wide" * wide)


def _table(table: Table, cell: Callable[[Row, int], str] = _plain) -> Markup:
    def line(name: str, cells: Iterable[str], kind: str = "") -> Markup:
        aligned = (tag(name, each, class_="number" * (at in table.numeric)) for at, each in enumerate(cells))
        return tag("tr", *aligned, class_=kind)

    rows = [
        line("td", (cell(row, at) for at in range(len(row))), "total" * (index in table.totals))
        for index, row in enumerate(table.rows)
    ]
    header = [line("th", table.header)] if table.header and rows else []
    return tag("div", tag("table", *header, *rows, class_="" if table.header else "facts"), class_="scroll")


def _key(kind: str) -> Markup:
    return tag("span", tag("i", class_=kind), kind, class_="key")


def _legend(kinds: Iterable[str]) -> Markup:
    return tag("p", *map(_key, kinds), class_="legend")


def _notes(notes: Sequence[str]) -> Markup:
    return tag("p", " ".join(notes), class_="notes") if notes else Markup()

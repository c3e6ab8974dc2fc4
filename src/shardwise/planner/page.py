"""Renders a report's page from the template `page.html`, and draws its charts in SVG."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup, escape

from shardwise._utils.units import duration, format_bytes, printable
from shardwise.graph.pipeline_schedules import Timed
from shardwise.plan import Prediction


def render(**context: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shardwise.planner", ""),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    charts = (time_bars, memory_bars, memory_chart, frontier_chart, schedule_chart)
    page = environment.get_template("page.html").render(context | {each.__name__: each for each in charts})
    return page.lstrip() + "\n"


def tag(name: str, /, *children: str, **attributes: str | float) -> Markup:
    """An element of SVG. Text among its children is escaped, and a last underscore of a keyword dropped."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute_value(value)}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{written}>{Markup().join(children)}</{name}>")


def _attribute_value(value: str | float) -> str:
    return escape(value) if isinstance(value, str) else f"{round(value, 2):g}"


# --- Charts. Their colours come from `page.css`, by class. ---

_WIDTH, _HEIGHT = 520, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 18, 16, 42
_MOST_POINTS = 440
_MOST_ACTIONS = 20_000
_ROW = 26
_FURTHEST = 4  # times the plan's own figure. A chart that reached further would hide the plan.


class ChartAxis(NamedTuple):
    """From 0 to `most`, which lie at the pixels `start` and `end`."""

    most: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        return self.start + (self.end - self.start) * value / (self.most or 1)

    def ticks(self, unit: float = 1) -> list[float]:
        rough = (self.most or 1) / unit / 6
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * each for each in (1, 2, 5, 10) if power * each >= rough) * unit
        return [step * at for at in range(int(self.most / step) + 1)]

    def byte_ticks(self) -> list[float]:
        return self.ticks(1024 ** int(math.log(max(self.most, 1), 1024)))


def time_bars(predictions: Mapping[str, Prediction]) -> Markup:
    return _bar_chart({name: each.seconds for name, each in predictions.items()}, duration)


def memory_bars(predictions: Mapping[str, Prediction], budget: int) -> Markup:
    return _bar_chart({name: each.bytes for name, each in predictions.items()}, format_bytes, budget)


def _bar_chart(
    parts: Mapping[str, Mapping[str, float]], written: Callable[[float], str], limit: float | None = None
) -> Markup:
    """A stacked bar for each name. One that is far longer than the first runs off the chart."""
    totals = [sum(kinds.values()) for kinds in parts.values()]
    x = ChartAxis(min(max(totals), _FURTHEST * totals[0]), 100, _WIDTH - 70)
    shapes = []
    for row, (name, kinds) in enumerate(parts.items()):
        top, reached = _TOP + row * _ROW, 0.0
        shapes.append(tag("text", name, x=x(0) - 8, y=top + 13, class_="end"))
        for kind, size in kinds.items():
            if (width := x(min(reached + size, x.most)) - x(reached)) > 0:
                hint = tag("title", f"{kind}: {written(size)}")
                shapes.append(tag("rect", hint, x=x(reached), y=top, width=width, height=18, class_=kind))
            reached += size
        label = "› " * (totals[row] > x.most) + written(totals[row])  # noqa: RUF001
        shapes.append(tag("text", label, x=x(min(reached, x.most)) + 5, y=top + 13, class_="halo"))
    height = _TOP + len(parts) * _ROW
    if limit and limit <= x.most:
        shapes.insert(0, _budget_upright(x(limit), height - 4))
    return _svg("This plan beside the presets", _WIDTH, height, shapes)


def memory_chart(timeline: Mapping[str, Sequence[float]], budget: int) -> Markup:
    sizes = np.array(list(timeline.values()))
    totals = sizes.sum(0)
    # Each point is the fullest moment of its stretch, so that no peak is lost.
    stretches = np.array_split(np.arange(len(totals)), min(len(totals), _MOST_POINTS))
    tops = sizes[:, [each[totals[each].argmax()] for each in stretches]].cumsum(0)
    x = ChartAxis(len(stretches) - 1, _LEFT, _WIDTH - _RIGHT)
    y = ChartAxis(1.08 * _with_budget(totals.max(), budget), _HEIGHT - _BOTTOM, _TOP)
    shapes = list(_levels(y, y.byte_ticks(), format_bytes))
    for kind, top in reversed(list(zip(timeline, tops, strict=True))):
        outline = [(0, 0), *enumerate(top), (x.most, 0)]
        shapes.append(tag("polygon", tag("title", kind), points=_points(x, y, outline), class_=kind))
    if budget <= y.most:
        shapes.append(tag("path", d=f"M{x.start} {y(budget):.1f}H{x.end}", class_="budget"))
        shapes.append(tag("text", "budget", x=x.end, y=y(budget) - 5, class_="end warn"))
    shapes.append(_caption("the operators of one step, in order", _WIDTH, _HEIGHT - 16))
    return _svg("Memory by kind through one step", _WIDTH, _HEIGHT, shapes)


def frontier_chart(front: Sequence[Prediction], marked: Mapping[str, Prediction], budget: int) -> Markup:
    """The first of `marked` is the plan. Others that lie far from the frontier are held at the edge."""
    near = [*front, next(iter(marked.values()))]

    def reach(size: Callable[[Prediction], float]) -> float:
        most = max(map(size, near))
        return max([most, *(size(each) for each in marked.values() if size(each) < _FURTHEST * most)])

    x = ChartAxis(1.1 * _with_budget(reach(lambda p: p.peak_bytes), budget), _LEFT, _WIDTH - _RIGHT)
    y = ChartAxis(1.15 * reach(lambda p: p.step_seconds), _HEIGHT - _BOTTOM, _TOP)
    shapes = [*_levels(y, y.ticks(), _tick), *_uprights(x, y.start, x.byte_ticks(), format_bytes)]
    if budget <= x.most:
        shapes.append(_budget_upright(x(budget), y.start))
    line = _points(x, y, [(each.peak_bytes, each.step_seconds) for each in front])
    shapes.append(tag("polyline", points=line, class_="front"))
    labels: list[tuple[float, float]] = []
    for name, each in [*(("", each) for each in front), *reversed(list(marked.items()))]:
        at, level = x(min(each.peak_bytes, x.most)), y(min(each.step_seconds, y.most))
        hint = tag("title", f"{duration(each.step_seconds)}, {format_bytes(each.peak_bytes)}")
        kind = "chosen" if each is near[-1] and name else "preset" if name else "point"
        shapes.append(tag("circle", hint, cx=at, cy=level, r=5 if name else 3, class_=kind))
        if name:
            is_beyond = each.peak_bytes > x.most or each.step_seconds > y.most
            labels.append((at, level := _free_level(at, level, labels, below=kind == "chosen")))
            side = "end" if at > _WIDTH - 80 else "" if at < _LEFT + 60 else "middle"
            text = name + " (off the chart)" * is_beyond
            shapes.append(tag("text", text, x=at, y=level, class_=f"halo label {side}"))
    shapes.append(_caption("peak memory", _WIDTH, _HEIGHT - 6))
    return _svg("Step time against peak memory", _WIDTH, _HEIGHT, shapes)


def schedule_chart(ranks: Sequence[Sequence[Timed]], step_seconds: float) -> Markup:
    """A row for each rank. Of a very long schedule, it draws the first and last rows that can be afforded."""
    width, most = 2 * _WIDTH + 40, max(1, _MOST_ACTIONS // max(map(len, ranks)) // 2)
    shown = [rank for rank in range(len(ranks)) if rank < most or rank >= len(ranks) - most]
    x, bottom = ChartAxis(step_seconds, _LEFT, width - _RIGHT), 4 + len(shown) * _ROW
    shapes = list(_uprights(x, bottom, x.ticks(), _tick))
    for row, rank in enumerate(shown):
        top = 4 + row * _ROW
        shapes.append(tag("text", f"rank {rank}", x=_LEFT - 8, y=top + 15, class_="end"))
        shapes.append(tag("rect", x=x.start, y=top, width=x.end - x.start, height=22, class_="idle"))
        for action, start, end in ranks[rank]:
            room, kind = x(end) - x(start), action.kind.name.lower() + " later" * (action.stage >= len(ranks))
            hint = tag("title", f"{action}: {duration(end - start)}")
            gap = min(1, room / 4)
            shapes.append(tag("rect", hint, x=x(start), y=top, width=room - gap, height=22, class_=kind))
            if room > 7 * len(number := str(action.micro_batch)) + 2:
                shapes.append(tag("text", number, x=x(start) + room / 2, y=top + 15, class_="middle inside"))
    return _svg("The pipeline's schedule", width, bottom + 24, shapes)


def _free_level(at: float, level: float, labels: Sequence[tuple[float, float]], *, below: bool) -> float:
    """Where a point's label is nearest to it, and covers no other."""
    above, under = (
        [level + first + way * 13 * line for line in range(4)] for first, way in ((-10, -1), (19, 1))
    )
    places = [each for each in (under + above if below else above + under) if _TOP < each < _HEIGHT - _BOTTOM]
    return min(places, key=lambda each: sum(abs(at - a) < 110 and abs(each - b) < 12 for a, b in labels))


def _svg(label: str, width: float, height: float, shapes: Sequence[Markup]) -> Markup:
    return tag("svg", *shapes, viewBox=f"0 0 {width} {height}", role="img", aria_label=label)


def _with_budget(most: float, budget: int) -> float:
    """A budget far above all else would flatten the picture."""
    return max(most, budget) if budget < 2 * most else most


def _points(x: ChartAxis, y: ChartAxis, points: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x(a):.1f},{y(b):.1f}" for a, b in points)


def _tick(seconds: float) -> str:
    number, _, unit = duration(seconds).partition(" ")
    return f"{number.rstrip('0').rstrip('.') if '.' in number else number} {unit}".strip()


def _levels(y: ChartAxis, ticks: Sequence[float], written: Callable[[float], str]) -> Iterator[Markup]:
    for tick in ticks:
        yield tag("path", d=f"M{_LEFT} {y(tick):.1f}H{_WIDTH - _RIGHT}", class_="grid")
        yield tag("text", written(tick) if tick else "0", x=_LEFT - 8, y=y(tick) + 4, class_="end")


def _uprights(
    x: ChartAxis, level: float, ticks: Sequence[float], written: Callable[[float], str]
) -> Iterator[Markup]:
    for tick in ticks:
        yield tag("path", d=f"M{x(tick):.1f} {level}v4", class_="grid")
        yield tag("text", written(tick) if tick else "0", x=x(tick), y=level + 17, class_="middle")


def _budget_upright(at: float, bottom: float) -> Markup:
    line = tag("path", d=f"M{at:.1f} {_TOP - 3}V{bottom}", class_="budget")
    return tag("g", line, tag("text", "budget", x=at, y=_TOP - 6, class_="middle warn"))


def _caption(text: str, width: float, level: float) -> Markup:
    return tag("text", text, x=(width + _LEFT - _RIGHT) / 2, y=level, class_="middle")

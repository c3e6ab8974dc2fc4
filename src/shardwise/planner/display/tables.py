"""What a report says, in cells of plain text."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from shardwise._utils.units import amount, duration, format_bytes, plural, sizes
from shardwise.cost.fabric import fabric_of
from shardwise.errors import PlanError
from shardwise.layout import Mesh, Shard
from shardwise.plan import ParamLayout, Plan, Prediction, Scope, Solver, stage_mesh
from shardwise.planner.report import Report
from shardwise.planner.request import NothingFits

# --- Names of repeated layers ---


class FoldedName(NamedTuple):
    name: str
    members: list[str]


def fold_names(keys: Mapping[str, Hashable]) -> list[FoldedName]:
    """Writes the names of repeated layers as one, such as `layers.{0-31}.mlp.weight`.

    It joins the names that differ only in their numbers and map to equal values, in their first order.
    """
    rows = [(tuple(name.split(".")), [name]) for name in keys]
    for at in range(max((len(parts) for parts, _ in rows), default=0)):
        groups: dict[Hashable, list[tuple[tuple[str, ...], list[str]]]] = {}
        for parts, members in rows:
            is_numbered = at < len(parts) and _is_number(parts[at])
            key = (parts[:at], parts[at + 1 :], keys[members[0]]) if is_numbered else members[0]
            groups.setdefault(key, []).append((parts, members))
        rows = []
        for group in groups.values():
            parts = group[0][0]
            if len(group) > 1:
                parts = (
                    *parts[:at],
                    f"{{{format_ranges(int(each[at]) for each, _ in group)}}}",
                    *parts[at + 1 :],
                )
            rows.append((parts, [name for _, members in group for name in members]))
    return [FoldedName(".".join(parts), members) for parts, members in rows]


def format_ranges(numbers: Iterable[int]) -> str:
    """Such as "0-3,7", or "0,2,...,30"."""
    ordered = sorted(set(numbers))
    steps = {b - a for a, b in itertools.pairwise(ordered)}
    if len(ordered) > 4 and len(steps) == 1 and steps != {1}:
        return f"{ordered[0]},{ordered[1]},...,{ordered[-1]}"
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(ordered), lambda e: e[1] - e[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _is_number(part: str) -> bool:
    return part.isdecimal() and len(part) < 10 and part == str(int(part))


# --- Tables ---

Row = Sequence[str]


class Table(NamedTuple):
    title: str
    header: Row  # empty for a list of facts
    rows: Sequence[Row]
    numeric: range = range(0)  # the columns to align on the right
    notes: Sequence[str] = ()
    totals: Sequence[int] = ()  # the rows that stand out


def subject(report: Report) -> str:
    plan = report.plan
    count = sum(math.prod(param_layout.shape) for param_layout in plan.parameters.values())
    precision = f", {report.precision}" if report.precision else ""
    return f"{amount(count)} parameters{precision}, on {plan.mesh.size:,} × {report.cluster.name}"


def predictions(report: Report) -> dict[str, Prediction]:
    assert report.plan.predicted
    return {"this plan": report.plan.predicted, **report.presets}


def choices(report: Report) -> Table:
    plan, mesh = report.plan, report.plan.mesh
    axes = (
        f"{name}={size}" + f" ({fabric_of(report.cluster, mesh, (axis,)).name})" * (size > 1)
        for axis, (name, size) in enumerate(zip(mesh.names, mesh.shape, strict=True))
    )
    rows = [
        ("mesh", ", ".join(axes)),
        ("parameters", _shares(plan)),
        ("micro-batches", str(plan.micro_batches)),
        ("recomputed", _names(plan.recompute) or "nothing"),
    ]
    if plan.cuts:
        rows.append(("pipeline", f"{len(plan.cuts) + 1} stages, {plan.schedule}"))
        rows.append(("stages begin at", _names(plan.cuts)))
    return Table("Plan", (), rows)


def layouts(report: Report) -> Table:
    plan, mesh = report.plan, stage_mesh(report.plan.mesh)
    piped = plan.pipeline_ranks > 1
    rows = [
        [name, sizes(shape), *map(str, plan.inputs[name]), "", *[""] * piped]
        for name, shape in report.batch.items()
    ]
    keys = {name: (r.shape, r.compute, r.sharded, r.zero) for name, r in plan.parameters.items()}
    for name, members in fold_names(keys):
        param_layout = plan.parameters[members[0]]
        holders = format_ranges(rank for each in members for rank in plan.parameters[each].holders)
        rows.append(
            [
                name,
                sizes(param_layout.shape),
                *map(str, param_layout.layout),
                _state(param_layout, mesh),
                *[holders] * piped,
            ]
        )
    notes = ["Between steps, along each axis: R is replicated, and S1 is split on dimension 1."]
    param_layouts = plan.parameters.values()
    if any(
        isinstance(p, Shard) and p != Shard(p.dim)
        for param_layout in param_layouts
        for p in param_layout.compute
    ):
        notes.append("S1[g,*,b] splits each of g groups, in blocks of b.")
    if any(param_layout.zero for param_layout in param_layouts):
        notes.append(
            "ZeRO-1 shards optimizer state, ZeRO-2 gradients too, and ZeRO-3 also the parameter, which is "
            "gathered for use. Any other split is computed with as it lies."
        )
    axes = (f"{name}={size}" for name, size in zip(mesh.names, mesh.shape, strict=True))
    return Table("Layouts", ["tensor", "shape", *axes, "state", *["pp rank"] * piped], rows, notes=notes)


def collectives(report: Report) -> Table:
    rows = [
        (
            c.carries,
            c.move,
            ",".join(c.axes),
            c.fabric,
            f"{c.calls:,}",
            format_bytes(c.bytes),
            duration(c.seconds),
        )
        for c in report.collectives
        if c.bytes
    ]
    notes = [] if rows else ["There are none."]
    if report.plan.cuts:
        notes.append("Summed over the stages, and without the messages between them.")
    header = ("of", "collective", "axes", "fabric", "calls", "sent by a rank", "time")
    return Table("Collectives in a step", header, rows, range(4, 7), notes)


def time(report: Report) -> Table:
    found = predictions(report)
    own, rivals = found["this plan"], list(found.values())
    kinds = [kind for kind in own.seconds if any(each.seconds[kind] > 1e-9 for each in rivals)]
    rows = [[kind, *(duration(each.seconds[kind]) for each in rivals)] for kind in kinds]
    rows.append(["step", *(duration(each.step_seconds) for each in rivals)])
    rows.append(
        ["against this plan", "", *(f"{p.step_seconds / own.step_seconds:,.2f}×" for p in rivals[1:])]
    )
    return Table("Time", ["", *found], rows, range(1, len(found) + 1), totals=[len(kinds)])


def memory(report: Report) -> Table:
    found = predictions(report)
    rivals = list(found.values())
    kinds = [kind for kind in rivals[0].bytes if any(each.bytes[kind] for each in rivals)]
    rows = [[kind, *(format_bytes(each.bytes[kind]) for each in rivals)] for kind in kinds]
    rows.append(["peak", *(format_bytes(each.peak_bytes) for each in rivals)])
    verdicts = ("fits" if each.peak_bytes <= report.budget else "does not fit" for each in rivals)
    rows.append([f"in {format_bytes(report.budget)}", *verdicts])
    notes = [
        "The presets have this mesh, and may recompute. "
        "Tensor parallelism has its last axis, and ZeRO-1 the rest."
    ]
    return Table(
        "Memory of the fullest rank", ["", *found], rows, range(1, len(found) + 1), notes, [len(kinds)]
    )


def solver(report: Report) -> Table:
    found = report.plan.solver
    assert found
    search = "full" if found.radius is None else f"seeded, radius {found.radius}"
    relaxation = f"{found.lp_objective:.6g} s, {found.lp_status.lower()}"
    rows = [
        ("search", f"{search}, {plural(found.variables, 'variable')}, {duration(found.seconds)}"),
        ("objective", f"{found.objective:.6g} s"),
        ("lower bound", f"{found.lower_bound:.6g} s, a gap of {found.gap:.2%}"),
        ("it bounds", _scope(report.plan, found)),
        ("LP relaxation", f"{relaxation}, {plural(found.fractional, 'fractional variable')}"),
    ]
    return Table("Solver", (), rows, notes=[str(report.coverage)] if report.coverage else [])


def ranking(report: Report) -> Table:
    assert report.plan.predicted
    best = report.plan.predicted.step_seconds
    rows = [[str(mesh), *_ranked(plan, best)] for mesh, plan in report.ranking]
    header = ("mesh", "step", "against best", "peak", "gap", "micro-batches", "notes")
    notes = ["A mesh is refined only while it may still win, so those with a wide gap could do better."]
    return Table("Meshes", header, rows, range(1, 6), notes, totals=[0])


def _scope(plan: Plan, found: Solver) -> str:
    if found.scope is Scope.FULL:
        return "the full problem: every plan on this mesh that keeps the pins and treats like layers alike"
    is_seeded = found.radius is not None and found.radius < len(stage_mesh(plan.mesh).shape)
    limits = [f"within radius {found.radius} of this one"] * is_seeded
    limits += ["with these stages and this share of bubble"] * bool(plan.cuts)
    which = ", ".join(limits) or "that recompute every block or none"
    return f"a restricted problem: only plans {which}, at this number of micro-batches"


def _ranked(plan: Plan | PlanError, best: float) -> Row:
    if isinstance(plan, NothingFits):
        return "", "", format_bytes(plan.smallest.peak_bytes), "", "", "does not fit"
    if isinstance(plan, PlanError):
        return "", "", "", "", "", str(plan).partition(". ")[0]
    assert plan.predicted
    assert plan.solver
    notes = [plan.schedule, plan.recompute and f"{plural(len(plan.recompute), 'block')} recomputed"]
    return (
        duration(plan.predicted.step_seconds),
        f"{plan.predicted.step_seconds / best:,.2f}×",
        format_bytes(plan.predicted.peak_bytes),
        f"{plan.solver.gap:.1%}",
        str(plan.micro_batches),
        ", ".join(note for note in notes if note),
    )


def _shares(plan: Plan) -> str:
    """What fraction of the model's parameters is sharded in each way."""
    counts: Counter[str] = Counter()
    for param_layout in plan.parameters.values():
        ways = ["split"] * any(isinstance(each, Shard) for each in param_layout.compute)
        ways += [f"under ZeRO-{param_layout.zero}"] * bool(param_layout.zero)
        counts[" and ".join(ways) or "replicated"] += math.prod(param_layout.shape)
    shares = ((way, count / (counts.total() or 1)) for way, count in counts.most_common())
    return ", ".join(f"{share:.0%} {way}" for way, share in shares if share >= 0.005)


def _state(param_layout: ParamLayout, mesh: Mesh) -> str:
    return (
        f"ZeRO-{param_layout.zero} on {','.join(mesh.names[axis] for axis in param_layout.sharded)}"
        if param_layout.zero
        else ""
    )


def _names(modules: Sequence[str]) -> str:
    return ", ".join(each.name for each in fold_names(dict.fromkeys(modules)))

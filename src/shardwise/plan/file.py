"""Reads and writes plan files. docs/planner.md describes the format."""

import dataclasses
import functools
import json
import os
import reprlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, NoReturn, TypeVar

from shardwise._utils.files import read_user_file, unique_keys, write_whole
from shardwise.cost.cluster import Cluster
from shardwise.errors import PlanError, UsageError
from shardwise.layout import Layout, Mesh, Partial, Placement, Shard, check_layout, describe
from shardwise.layout.placement import parse_placement
from shardwise.plan.plan import (
    PIPELINE,
    SCHEDULES,
    ParamLayout,
    Plan,
    Prediction,
    Scope,
    Solver,
    pipeline_ranks,
    stage_mesh,
)

# --- Typed fields of parsed JSON ---

T = TypeVar("T")
_LARGEST_NUMBER = 1 << 80
_LONGEST_TEXT = 1 << 16


class JsonField(NamedTuple):
    """A value of parsed JSON with its path. It gives typed values, and says where one is wrong."""

    value: Any
    where: str = ""

    def refuse(self, problem: str) -> NoReturn:
        raise PlanError(f"{self.where}: {problem}" if self.where else problem)

    def require(self, holds: object, wanted: str) -> None:
        if not holds:
            self.refuse(f"{reprlib.repr(self.value)} is not {wanted}.")

    def optional(self, read: Callable[["JsonField"], T]) -> T | None:
        return None if self.value is None else read(self)

    def flag(self) -> bool:
        self.require(isinstance(self.value, bool), "true or false")
        return bool(self.value)

    def whole(self, least: int = 0, most: int = _LARGEST_NUMBER) -> int:
        # Tools that hold every number as a float write 2 as 2.0.
        fits = type(self.value) in (int, float) and least <= self.value <= most and self.value % 1 == 0
        self.require(
            fits, f"a whole number from {least} {'up' if most == _LARGEST_NUMBER else f'to {most:,}'}"
        )
        return int(self.value)

    def number(self, least: float = -_LARGEST_NUMBER) -> float:
        self.require(
            type(self.value) in (int, float) and least <= self.value <= _LARGEST_NUMBER, "a number in range"
        )
        return float(self.value)

    def text(self) -> str:
        fits = isinstance(self.value, str) and len(self.value) <= _LONGEST_TEXT
        self.require(fits, f"text of at most {_LONGEST_TEXT:,} characters")
        return str(self.value)

    def one_of(self, choices: Collection[str]) -> str:
        self.require(isinstance(self.value, str) and self.value in choices, f"one of {', '.join(choices)}")
        return str(self.value)

    def each(self, read: Callable[["JsonField"], T], most: int = _LARGEST_NUMBER) -> tuple[T, ...]:
        self.require(isinstance(self.value, list), "a list")
        self.require(len(self.value) <= most, f"a list of at most {most:,}")
        return tuple(read(JsonField(item, f"{self.where}[{at}]")) for at, item in enumerate(self.value))

    def distinct(self, read: Callable[["JsonField"], T], most: int = _LARGEST_NUMBER) -> tuple[T, ...]:
        items = self.each(read, most)
        self.require(len(set(items)) == len(items), "free of repeats")
        return items

    def named(self, read: Callable[["JsonField"], T]) -> dict[str, T]:
        """An object whose keys are the user's."""
        self.require(isinstance(self.value, dict), "an object")
        return {
            JsonField(key, self.where).text(): read(JsonField(item, f"{self.where}[{key[:200]!r}]"))
            for key, item in self.value.items()
        }

    def record(self, *keys: str) -> dict[str, "JsonField"]:
        """An object with just these keys. Ignoring an unknown key could run a different plan."""
        self.require(isinstance(self.value, dict), "an object")
        if missing := [key for key in keys if key not in self.value]:
            self.refuse(f"There is no {', '.join(missing)}. Write a plan with `shardwise plan --json`.")
        if unknown := [key for key in self.value if key not in keys]:
            self.refuse(f"Unknown key {reprlib.repr(unknown[0])}. The keys here are {', '.join(keys)}.")
        return {key: JsonField(self.value[key], f"{self.where}.{key}".lstrip(".")) for key in keys}


# --- Reading a plan from JSON ---

FORMAT_VERSION = 1
_MOST_RANKS = 1 << 20
_MOST_AXES = 5
_MOST_DIMS = 64
_KEYS = (
    *("format_version", "mesh", "axes", "shards", "predicted", "solver", "micro_batches", "recompute"),
    *("cuts", "schedule", "cluster", "inputs", "parameters", "operators", "sequences"),
)


def from_json(table: Any) -> Plan:
    """A plan that is consistent in itself. Whether it suits a model is checked when it runs."""
    _check_version(table)
    fields = JsonField(table).record(*_KEYS)
    mesh = _mesh(fields["mesh"], fields["axes"])
    stage, ranks = stage_mesh(mesh), pipeline_ranks(mesh)
    shards = [
        each.flag() for each in fields["shards"].record("parameters", "gradients", "optimizer").values()
    ]
    if shards != sorted(shards):
        fields["shards"].refuse("Sharded parameters need sharded gradients, and those a sharded optimizer.")
    sequences = fields["sequences"].each(lambda lines: lines.each(functools.partial(_operator, stage)))
    plan = Plan(
        mesh,
        shards_parameters=shards[0],
        shards_gradients=shards[1],
        shards_optimizer=shards[2],
        parameters=fields["parameters"].named(functools.partial(_read_param_layout, stage, ranks)),
        inputs=fields["inputs"].named(functools.partial(_layout, stage)),
        operators=fields["operators"].named(lambda at: sequences[at.whole(0, len(sequences) - 1)]),
        micro_batches=fields["micro_batches"].whole(1, _MOST_RANKS),
        recompute=fields["recompute"].distinct(JsonField.text),
        cuts=fields["cuts"].distinct(JsonField.text),
        schedule=fields["schedule"].optional(lambda name: name.one_of(SCHEDULES)),
        cluster=fields["cluster"].optional(_cluster),
        predicted=fields["predicted"].optional(_prediction),
        solver=fields["solver"].optional(_solver),
    )
    _check_pipeline(plan)
    if plan.is_solved and plan.cluster is None:
        fields["cluster"].refuse("A solved plan needs the cluster that it was priced for.")
    if not plan.is_solved and (plan.operators or mesh.names != ("dp", "fsdp")):
        fields["parameters"].refuse(
            "Only a data-parallel plan, on the axes dp and fsdp, can do without them."
        )
    return plan


def _check_version(table: Any) -> None:
    if not isinstance(table, dict) or "format_version" not in table:
        raise PlanError("It has no format_version, so it is no plan. Write one with `shardwise plan --json`.")
    if (version := JsonField(table["format_version"], "format_version").whole(1)) > FORMAT_VERSION:
        raise PlanError(
            f"Its format_version is {version}, which is newer than the {FORMAT_VERSION} that this Shardwise "
            "reads. Upgrade Shardwise, or plan again."
        )


def _mesh(field: JsonField, order: JsonField) -> Mesh:
    sizes = field.named(lambda size: size.whole(1, _MOST_RANKS))
    field.require(1 <= len(sizes) <= _MOST_AXES, f"a mesh of 1 to {_MOST_AXES} axes")
    names = order.distinct(JsonField.text, _MOST_AXES)
    order.require(set(names) == set(sizes), "an order of the mesh's axes")
    order.require(PIPELINE not in names[1:], f"an order with {PIPELINE} first")
    mesh = Mesh(names, tuple(sizes[name] for name in names))
    field.require(mesh.size <= _MOST_RANKS, f"a mesh of at most {_MOST_RANKS:,} ranks")
    return mesh


def _placement(field: JsonField) -> Placement:
    try:
        return parse_placement(field.text())
    except UsageError as error:
        field.refuse(str(error))


def _layout(mesh: Mesh, field: JsonField) -> Layout:
    layout = field.each(_placement, _MOST_AXES)
    field.require(len(layout) == len(mesh.shape), f"one placement for each axis of {mesh}")
    field.require(not any(isinstance(each, Partial) for each in layout), "free of partial sums")
    return layout


def _read_param_layout(mesh: Mesh, ranks: int, field: JsonField) -> ParamLayout:
    fields = field.record("layout", *(each.name for each in dataclasses.fields(ParamLayout)))

    def axis(index: JsonField) -> int:
        return index.whole(0, len(mesh.shape) - 1)

    param_layout = ParamLayout(
        shape=fields["shape"].each(JsonField.whole, _MOST_DIMS),
        compute=_layout(mesh, fields["compute"]),
        summed=fields["summed"].distinct(axis),
        sharded=fields["sharded"].distinct(axis),
        zero=fields["zero"].whole(0, 3),
        holders=fields["holders"].distinct(lambda rank: rank.whole(0, ranks - 1)),
    )
    try:
        check_layout(param_layout.shape, param_layout.compute, mesh)
    except UsageError as error:
        field.refuse(str(error))
    is_split = any(isinstance(param_layout.compute[each], Shard) for each in param_layout.summed)
    fields["summed"].require(not is_split, "a list of axes along which `compute` is replicated")
    fields["sharded"].require(
        set(param_layout.sharded) <= set(param_layout.summed), "among the `summed` axes"
    )
    fields["holders"].require(param_layout.holders, "a list of at least one rank")
    if _layout(mesh, fields["layout"]) != param_layout.layout:
        fields["layout"].refuse(
            f"Its compute, sharded and zero make it {describe(param_layout.layout)}. To choose another "
            "layout, plan again with a pin."
        )
    return param_layout


def _operator(mesh: Mesh, field: JsonField) -> str:
    name, _, strategies = field.text().partition(": ")
    fits = name and strategies and strategies.count(" | ") + 1 == len(mesh.shape)
    field.require(fits, f"an operator with a strategy for each axis of {mesh}")
    return field.text()


def _cluster(field: JsonField) -> dict[str, Any]:
    try:
        return Cluster.from_json(field.value).to_json()
    except UsageError as error:
        field.refuse(str(error))


def _prediction(field: JsonField) -> Prediction:
    fields = field.record(*(each.name for each in dataclasses.fields(Prediction)))
    return Prediction(
        fields["step_seconds"].number(0),
        fields["peak_bytes"].whole(),
        fields["seconds"].named(JsonField.number),
        fields["bytes"].named(JsonField.whole),
    )


def _solver(field: JsonField) -> Solver:
    fields = field.record(*(each.name for each in dataclasses.fields(Solver)))
    return Solver(
        objective=fields["objective"].number(0),
        lower_bound=fields["lower_bound"].number(),
        scope=Scope(fields["scope"].one_of(list(Scope))),
        radius=fields["radius"].optional(JsonField.whole),
        lp_objective=fields["lp_objective"].number(),
        lp_status=fields["lp_status"].text(),
        fractional=fields["fractional"].whole(),
        variables=fields["variables"].whole(),
        seconds=fields["seconds"].number(0),
    )


def _check_pipeline(plan: Plan) -> None:
    ranks, stages = plan.pipeline_ranks, len(plan.cuts) + 1
    if (plan.schedule is None) != (ranks == 1):
        raise PlanError(
            f"schedule: A plan has one just if its mesh has the axis {PIPELINE}. It is {plan.mesh}."
        )
    if stages % ranks or (stages > ranks) != (plan.schedule == "interleaved"):
        raise PlanError(
            f"cuts: They make {stages} stages, which do not suit {plan.schedule or 'a plain step'} "
            f"on the mesh {plan.mesh}."
        )


# --- Saving and loading ---

__all__ = ["from_json", "load", "save", "to_json"]

_LARGEST_FILE_BYTES = 64 << 20
_REMEDY = "Write a plan with `shardwise plan --json`."


def save(plan: Plan, path: str | os.PathLike[str]) -> None:
    write_whole(_format_json(to_json(plan)), path)


def load(path: str | os.PathLike[str]) -> Plan:
    if not isinstance(path, str | os.PathLike):
        raise PlanError(f"Plan.load takes the path of a plan file, not a {type(path).__name__}.")
    text = read_user_file(path, "plan file", _LARGEST_FILE_BYTES, error=PlanError, remedy=_REMEDY)
    try:
        return from_json(_parse_json(text))
    except PlanError as error:
        raise PlanError(f"Plan file {os.fspath(path)}: {error}") from None


def to_json(plan: Plan) -> dict[str, Any]:
    # Repeated layers run the same operators in the same way.
    sequences = {lines: at for at, lines in enumerate(dict.fromkeys(plan.operators.values()))}
    predicted, solver = plan.predicted, plan.solver
    return {
        "format_version": FORMAT_VERSION,
        "mesh": dict(zip(plan.mesh.names, plan.mesh.shape, strict=True)),
        "axes": list(plan.mesh.names),  # their order again, for tools that sort an object's keys
        "shards": {
            "parameters": plan.shards_parameters,
            "gradients": plan.shards_gradients,
            "optimizer": plan.shards_optimizer,
        },
        "predicted": predicted and dataclasses.asdict(predicted),
        "solver": solver and dataclasses.asdict(solver) | {"scope": solver.scope.value},
        "micro_batches": plan.micro_batches,
        "recompute": list(plan.recompute),
        "cuts": list(plan.cuts),
        "schedule": plan.schedule,
        "cluster": None if plan.cluster is None else dict(plan.cluster),
        "inputs": {name: _placements(layout) for name, layout in plan.inputs.items()},
        "parameters": {
            name: _write_param_layout(param_layout) for name, param_layout in plan.parameters.items()
        },
        "operators": {section: sequences[lines] for section, lines in plan.operators.items()},
        "sequences": list(map(list, sequences)),
    }


def _write_param_layout(param_layout: ParamLayout) -> dict[str, Any]:
    return {
        "layout": _placements(param_layout.layout),
        "shape": list(param_layout.shape),
        "compute": _placements(param_layout.compute),
        "summed": list(param_layout.summed),
        "sharded": list(param_layout.sharded),
        "zero": param_layout.zero,
        "holders": list(param_layout.holders),
    }


def _placements(layout: Layout) -> list[str]:
    return list(map(str, layout))


def _format_json(table: dict[str, Any]) -> str:
    """A line for each parameter and for each operator, so that two plans can be compared by `diff`."""

    def written(value: Any, depth: int, indent: str = "\n") -> str:
        if not (depth and value and isinstance(value, dict | list)):
            return json.dumps(value, allow_nan=False)
        inner = indent + " "
        if isinstance(value, list):
            return f"[{','.join(inner + written(each, depth - 1, inner) for each in value)}{indent}]"
        lines = (
            f"{inner}{json.dumps(key)}: {written(each, depth - 1 + (key == 'sequences'), inner)}"
            for key, each in value.items()
        )
        return f"{{{','.join(lines)}{indent}}}"

    return written(table, 2) + "\n"


def _parse_json(text: str) -> Any:
    try:
        if text.strip():
            return json.loads(text, object_pairs_hook=unique_keys)
        problem = "empty"
    except RecursionError:
        problem = "nested too deeply"
    except ValueError as error:
        problem = f"not valid JSON ({error})"
    raise PlanError(f"It is {problem}. {_REMEDY}")

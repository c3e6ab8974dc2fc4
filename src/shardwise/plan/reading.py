"""From parsed JSON to a plan that is consistent in itself. Whether it suits a model is seen when it runs."""

import dataclasses
import functools
from typing import Any

from shardwise.cost.cluster import Cluster
from shardwise.errors import PlanError, UsageError
from shardwise.layout import Layout, Mesh, Partial, Placement, Shard, check_layout, describe
from shardwise.layout.placement import parse_placement
from shardwise.plan.fields import Field
from shardwise.plan.plan import (
    PIPELINE,
    SCHEDULES,
    Plan,
    Prediction,
    Rest,
    Scope,
    Solver,
    pipeline_ranks,
    stage_mesh,
)

FORMAT_VERSION = 1
_MOST_RANKS = 1 << 20
_MOST_AXES = 5
_MOST_DIMS = 64
_KEYS = (
    *("format_version", "mesh", "axes", "shards", "predicted", "solver", "micro_batches", "recompute"),
    *("cuts", "schedule", "cluster", "inputs", "parameters", "operators", "sequences"),
)


def from_json(table: Any) -> Plan:
    _check_version(table)
    fields = Field(table).record(*_KEYS)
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
        parameters=fields["parameters"].named(functools.partial(_rest, stage, ranks)),
        inputs=fields["inputs"].named(functools.partial(_layout, stage)),
        operators=fields["operators"].named(lambda at: sequences[at.whole(0, len(sequences) - 1)]),
        micro_batches=fields["micro_batches"].whole(1, _MOST_RANKS),
        recompute=fields["recompute"].distinct(Field.text),
        cuts=fields["cuts"].distinct(Field.text),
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
    if (version := Field(table["format_version"], "format_version").whole(1)) > FORMAT_VERSION:
        raise PlanError(
            f"Its format_version is {version}, which is newer than the {FORMAT_VERSION} that this Shardwise "
            "reads. Upgrade Shardwise, or plan again."
        )


def _mesh(field: Field, order: Field) -> Mesh:
    sizes = field.named(lambda size: size.whole(1, _MOST_RANKS))
    field.require(1 <= len(sizes) <= _MOST_AXES, f"a mesh of 1 to {_MOST_AXES} axes")
    names = order.distinct(Field.text, _MOST_AXES)
    order.require(set(names) == set(sizes), "an order of the mesh's axes")
    order.require(PIPELINE not in names[1:], f"an order with {PIPELINE} first")
    mesh = Mesh(names, tuple(sizes[name] for name in names))
    field.require(mesh.size <= _MOST_RANKS, f"a mesh of at most {_MOST_RANKS:,} ranks")
    return mesh


def _placement(field: Field) -> Placement:
    try:
        return parse_placement(field.text())
    except UsageError as error:
        field.refuse(str(error))


def _layout(mesh: Mesh, field: Field) -> Layout:
    layout = field.each(_placement, _MOST_AXES)
    field.require(len(layout) == len(mesh.shape), f"one placement for each axis of {mesh}")
    field.require(not any(isinstance(each, Partial) for each in layout), "free of partial sums")
    return layout


def _rest(mesh: Mesh, ranks: int, field: Field) -> Rest:
    fields = field.record("layout", *(each.name for each in dataclasses.fields(Rest)))

    def axis(index: Field) -> int:
        return index.whole(0, len(mesh.shape) - 1)

    rest = Rest(
        shape=fields["shape"].each(Field.whole, _MOST_DIMS),
        compute=_layout(mesh, fields["compute"]),
        summed=fields["summed"].distinct(axis),
        sharded=fields["sharded"].distinct(axis),
        zero=fields["zero"].whole(0, 3),
        holders=fields["holders"].distinct(lambda rank: rank.whole(0, ranks - 1)),
    )
    try:
        check_layout(rest.shape, rest.compute, mesh)
    except UsageError as error:
        field.refuse(str(error))
    is_split = any(isinstance(rest.compute[each], Shard) for each in rest.summed)
    fields["summed"].require(not is_split, "a list of axes along which `compute` is replicated")
    fields["sharded"].require(set(rest.sharded) <= set(rest.summed), "among the `summed` axes")
    fields["holders"].require(rest.holders, "a list of at least one rank")
    if _layout(mesh, fields["layout"]) != rest.layout:
        fields["layout"].refuse(
            f"Its compute, sharded and zero make it {describe(rest.layout)}. To choose another layout, "
            "plan again with a pin."
        )
    return rest


def _operator(mesh: Mesh, field: Field) -> str:
    name, _, strategies = field.text().partition(": ")
    fits = name and strategies and strategies.count(" | ") + 1 == len(mesh.shape)
    field.require(fits, f"an operator with a strategy for each axis of {mesh}")
    return field.text()


def _cluster(field: Field) -> dict[str, Any]:
    try:
        return Cluster.from_json(field.value).to_json()
    except UsageError as error:
        field.refuse(str(error))


def _prediction(field: Field) -> Prediction:
    fields = field.record(*(each.name for each in dataclasses.fields(Prediction)))
    return Prediction(
        fields["step_seconds"].number(0),
        fields["peak_bytes"].whole(),
        fields["seconds"].named(Field.number),
        fields["bytes"].named(Field.whole),
    )


def _solver(field: Field) -> Solver:
    fields = field.record(*(each.name for each in dataclasses.fields(Solver)))
    return Solver(
        objective=fields["objective"].number(0),
        lower_bound=fields["lower_bound"].number(),
        scope=Scope(fields["scope"].one_of(list(Scope))),
        radius=fields["radius"].optional(Field.whole),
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

"""What `distribute` runs for a strategy's name, as a problem for the planner."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from shardwise.cost import Cluster
from shardwise.errors import PlanError, UsageError
from shardwise.fused_loss.heads import is_worth_fusing
from shardwise.graph.ir import HEAD_LOSS
from shardwise.layout import Mesh
from shardwise.plan import Plan, Prediction, stage_mesh
from shardwise.plan.presets import StrategySpec
from shardwise.planner.constraints import Parallelism
from shardwise.planner.request import NothingFits, Request
from shardwise.planner.search import Outcome, Planner
from shardwise.planner.workload import Workload

_USES = {
    "dp": Parallelism.DP,
    "fsdp": Parallelism.FSDP,
    "ep": Parallelism.EXPERT,
    "cp": Parallelism.CONTEXT,
    "tp": Parallelism.TENSOR,
}
_UNLIMITED = 1 << 70


def workloads_for(strategy: Plan | StrategySpec, workload: Callable[[bool], Workload]) -> list[Workload]:
    """`workload` is told whether a cross-entropy's classes may be split.

    Writing a softmax out costs passes over the logits, which pays only if its classes are then split.
    """
    return list(map(workload, (False, True) if strategy.mesh is None else ("tp" in strategy.mesh.names,)))


def plan_strategy(
    strategy: Plan | StrategySpec, ranks: int, workloads: list[Workload], cluster: Cluster, request: Request
) -> Outcome:
    if isinstance(strategy, Plan):
        return _data_parallel(strategy, workloads[0], cluster, request)
    planners = map(functools.partial(Planner, cluster=cluster, request=request), workloads)
    if strategy.mesh is not None:
        return next(planners).plan(
            strategy.mesh, tuple(_USES[name] for name in stage_mesh(strategy.mesh).names)
        )
    outcomes, refusals = [], []
    for planner in planners:
        try:
            outcomes.append(planner.best(ranks))
        except PlanError as error:
            refusals.append(error)
    if not outcomes:
        raise refusals[0]
    return min(outcomes, key=lambda outcome: outcome.candidate.predicted.step_seconds)


def compare(
    strategies: Mapping[str, Plan | StrategySpec],
    ranks: int,
    workload: Callable[..., Workload],
    cluster: Cluster,
    request: Request,
    progress: Callable[[int, int], None],
) -> tuple[str, Outcome]:
    """The quickest strategy that fits, or else the smallest. Its `presets` are all their predictions.

    `workload` is as for `workloads_for`, and may also be given another `fuse_loss`.
    """
    outcomes, predictions, refusals = {}, dict[str, Prediction](), []
    for name, strategy in strategies.items():
        progress(len(predictions), len(strategies))
        workloads = workloads_for(strategy, workload)
        parts = ranks * (request.micro_batches or 1)
        if isinstance(strategy, Plan) and request.fuse_loss is None and _is_too_small(workloads[0], parts):
            workloads = [workload(False, fuse_loss=False)]
        if (request.micro_batches or 1) > 1:
            _check_divisible(name, strategy, workloads[0])
        try:
            outcomes[name] = plan_strategy(strategy, ranks, workloads, cluster, request)
            predictions[name] = outcomes[name].candidate.predicted
        except NothingFits as error:
            predictions[name] = error.smallest
            refusals.append(error)
    if not outcomes:
        raise min(refusals, key=lambda error: error.smallest.peak_bytes)
    budget = request.memory or cluster.usable_memory
    best = min(
        outcomes, key=lambda name: (max(predictions[name].peak_bytes, budget), predictions[name].step_seconds)
    )
    return best, replace(outcomes[best], presets=predictions)


def _is_too_small(workload: Workload, parts: int) -> bool:
    """Whether a part of the batch has too few rows for a fused head. A data-parallel strategy goes by a
    rank's own rows, and the captured step by all."""
    signatures = (op.signature for op in workload.at(1)[0].ops)
    for call in (each.rule.call for each in signatures if each.rule and each.name == HEAD_LOSS):
        rows = math.prod(call["target"].shape) * -(-workload.rows // parts) // workload.rows
        classes, width = map(int, call["weight"].shape)
        if not is_worth_fusing(rows, classes, width, call["weight"].dtype):
            return True
    return False


def _check_divisible(name: str, strategy: Plan | StrategySpec, workload: Workload) -> None:
    """`distribute` refuses rows that interact. Past any other obstacle, only a graph strategy runs as one."""
    if (obstacle := workload.obstacle) and (obstacle.is_interaction or isinstance(strategy, Plan)):
        raise UsageError(
            f"{obstacle.reason}, so {name} cannot be priced in micro-batches. Drop them, and save memory by "
            "recomputing or with a smaller batch."
        )


def _data_parallel(strategy: Plan, workload: Workload, cluster: Cluster, request: Request) -> Outcome:
    """The solved plan with the same layouts. It makes no choice for itself, so it may not fit."""
    stage = strategy.shards_optimizer + strategy.shards_gradients + strategy.shards_parameters
    uses = {"dp": Parallelism.DDP, "fsdp": Parallelism(stage)}
    sizes = dict(zip(strategy.mesh.names, strategy.mesh.shape, strict=True))
    mesh = Mesh.of(**{name: size for name, size in sizes.items() if size > 1} or {"dp": 1})
    fixed = replace(
        request,
        memory=_UNLIMITED,
        micro_batches=min(request.micro_batches or 1, -(-workload.rows // mesh.size)),
        recompute=request.recompute or False,
    )
    return Planner(workload, cluster, fixed).plan(mesh, tuple(map(uses.__getitem__, mesh.names)))

"""Deals a flow's operators out to the stages of a pipeline."""

import itertools
from collections.abc import Sequence

import numpy as np

from shardwise.errors import PlanError
from shardwise.flow.blocks import within
from shardwise.flow.flow import STORED, Flow, Role


def stages_of(flow: Flow, cuts: Sequence[str]) -> list[int]:
    """Each operator's stage, where a new stage begins at each module in `cuts`.

    Forward values only move on to later stages, and backward values only to earlier ones.
    """
    stages: list[int] = []
    by_module: dict[str, int] = {}
    stage = 0
    for op in flow.ops:
        if not op.backward:
            while stage < len(cuts) and within(op.module, cuts[stage]):
                stage += 1
            by_module[op.module] = stage
            stages.append(stage)
            reached = stage
            continue
        # What a checkpoint recomputes differentiates nothing, and goes where its module ran.
        anchored = op.anchor >= 0 and not flow.ops[op.anchor].backward
        stage = stages[op.anchor] if anchored else by_module.get(op.module, stage) if op.module else stage
        makers = (flow.makers[value][0] for value in op.operands)
        stage = min([stage, *(stages[maker] for maker in makers if flow.ops[maker].backward)])
        stages.append(stage)
    if reached < len(cuts):
        after = f" after {cuts[reached - 1]}" if reached else ""
        raise PlanError(
            f"A pipeline stage is to begin at {cuts[reached]!r}, but no such module runs{after}. "
            "Name modules in the order in which the model calls them."
        )
    return stages


def holders(flow: Flow, stages: Sequence[int], ranks: int) -> dict[str, tuple[int, ...]]:
    """The pipeline ranks that need each parameter. One that nothing uses yet is held by all."""
    found: dict[str, set[int]] = {name: set() for name in flow.parameters}
    for op, stage in zip(flow.ops, stages, strict=True):
        if op.form.role in STORED:
            found[op.name].add(stage % ranks)
    return {name: tuple(sorted(held or range(ranks))) for name, held in found.items()}


def balanced_cuts(flow: Flow, seconds: Sequence[float], count: int) -> tuple[str, ...]:
    """Where `count` stages begin, so that the slowest is as quick as can be. `seconds` is by operator."""
    candidates = _beginnings(flow, by_block=True)
    if len(candidates) < count - 1:
        candidates = _beginnings(flow, by_block=False)
    if len(candidates) < count - 1:
        raise PlanError(
            f"The model has {len(candidates) + 1} modules with parameters, too few for {count} pipeline "
            "stages. Use a smaller pp, or a schedule other than 'interleaved'."
        )
    parts = np.bincount(stages_of(flow, candidates), np.asarray(seconds))
    # The sum of a high power of the stages' times is nearly their maximum, and also evens out the rest.
    ends = np.concatenate([[0], parts.cumsum()]) / parts.sum()
    spans = np.triu(ends[None] - ends[:, None]) ** 16 + np.tril(np.full((len(ends),) * 2, np.inf))
    best, starts = spans[0], []
    for _ in range(count - 1):
        starts.append((best[:, None] + spans).argmin(0))
        best = (best[:, None] + spans).min(0)
    chosen = itertools.accumulate(reversed(starts), lambda end, start: start[end], initial=len(parts))
    return tuple(candidates[part - 1] for part in list(chosen)[:0:-1])


def _beginnings(flow: Flow, *, by_block: bool) -> list[str]:
    """The modules with parameters, other than the first, in the order of their first operators."""
    forward = [op for op in flow.ops if not op.backward]
    owners = dict.fromkeys(
        (by_block and op.block) or op.module for op in forward if op.form.role is Role.PARAMETER
    )
    paths = list(dict.fromkeys(op.module for op in forward))
    starts: dict[int, str] = {}
    for owner in filter(None, owners):
        starts.setdefault(next(at for at, path in enumerate(paths) if within(path, owner)), owner)
    return [starts[at] for at in sorted(starts)][0 if "" in list(owners)[:1] else 1 :]

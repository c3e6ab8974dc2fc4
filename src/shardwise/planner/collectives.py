"""Adds up what a plan sends in one step."""

from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardwise.layout import Move

if TYPE_CHECKING:
    from shardwise.planner.budget import Candidate


class Collective(NamedTuple):
    """All the collectives of one kind in one step, summed over the stages of a pipeline."""

    carries: str  # "activations", "parameters" or "gradients"
    move: Move
    axes: tuple[str, ...]
    fabric: str
    calls: int
    bytes: float  # that the busiest rank sends
    seconds: float


def collectives_of(candidate: "Candidate") -> list[Collective]:
    solution, simulator = candidate.solution, candidate.simulator
    catalogue, variables, grid = solution.catalogue, simulator.folding.variables, solution.catalogue.grid
    totals: dict[tuple[str, Move, tuple[int, ...]], np.ndarray] = defaultdict(lambda: np.zeros(3))

    crossings = simulator.runs(candidate.recomputed)[1] * simulator.pipeline.micro_batches
    for link, count in zip(simulator.folding.links, crossings, strict=True):
        source = catalogue.layout(variables[link.maker], solution.options[link.maker], link.made)
        target = catalogue.layout(variables[link.reader], solution.options[link.reader], link.read)
        is_gradient = variables[link.reader].stored is not None
        carries = "gradients" if is_gradient else "parameters" if link.surcharge > 1 else "activations"
        for step in grid.steps(link.spec, source, target):
            if not step.move.is_local:
                sent = step.elements * link.spec.dtype.itemsize
                seconds = grid.fabric(step.axis).seconds(step.move, sent) * link.surcharge
                totals[carries, step.move, (step.axis,)] += count * np.array([1, sent, seconds])

    for variable, option in zip(variables, solution.options, strict=True):
        for move, axes, count, size, seconds in option.traffic:
            carries = "parameters" if move is Move.ALL_GATHER else "gradients"
            totals[carries, move, axes] += len(variable.names) * count * np.array([1, size, seconds])

    found = []
    for (carries, move, axes), total in totals.items():
        names, (calls, size, seconds) = tuple(grid.mesh.names[axis] for axis in axes), total.tolist()
        found.append(Collective(carries, move, names, grid.fabric(*axes).name, round(calls), size, seconds))
    return sorted(found, key=lambda each: -each.seconds)

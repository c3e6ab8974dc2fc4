"""Sets a model up under a graph strategy."""

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.comm.communicator import Communicator
from shardwise.cost import parse_bytes
from shardwise.drivers.programs import ProgramDriver
from shardwise.flow.schedules import Schedule
from shardwise.layout import Mesh
from shardwise.plan import Plan
from shardwise.planner.request import Request
from shardwise.presets import Outline
from shardwise.run.arguments import Options
from shardwise.run.graphs import solving
from shardwise.run.graphs.steps import PlannedSteps
from shardwise.run.randomness import Randomness
from shardwise.store.axes import Axes
from shardwise.store.origin import Origin
from shardwise.store.planned import PlannedStore
from shardwise.store.share import Share


def check_suits(plan: Plan | Outline, model: nn.Module) -> None:
    if isinstance(plan, Plan):
        solving.check_suits(plan, model)


def planned_steps(
    model: nn.Module,
    optimizers: list[Optimizer],
    outside: list[Share],
    origin: Origin,
    plan: Plan | Outline,
    comm: Communicator,
    device: torch.device,
    options: Options,
    randomness: Randomness,
) -> PlannedSteps:
    """Until the first step takes up a plan, the state rests as under ZeRO-3."""
    request = Request(
        memory=None if options.memory is None else parse_bytes(options.memory),
        micro_batches=options.micro_batches,
        recompute=options.recompute,
        schedule=None if options.schedule is None else Schedule.named(options.schedule),
        cuts=None if options.cuts is None else tuple(options.cuts),
    )
    resting = Plan(Mesh.of(dp=1, fsdp=comm.world_size), True, True, True)
    axes = Axes(comm, None, None, None)
    store = PlannedStore(model, optimizers, outside, origin, resting, axes, device, None)
    return PlannedSteps(ProgramDriver(store), plan, request, optimizers, options.compute_dtype, randomness)

"""Sets a model up under a graph strategy."""

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise._utils.units import parse_bytes
from shardwise.comm.communicator import Communicator
from shardwise.engine.rng import Randomness
from shardwise.graph.execute import plan_cache
from shardwise.graph.execute.engine import GraphEngine
from shardwise.graph.execute.steps import GraphSteps
from shardwise.graph.pipeline_schedules import Schedule
from shardwise.init import WeightSource
from shardwise.layout import Mesh
from shardwise.plan import Plan
from shardwise.plan.presets import StrategySpec
from shardwise.planner.request import Request
from shardwise.run.config import Options
from shardwise.state.mesh import Axes
from shardwise.state.param import ShardedParam
from shardwise.state.planned_state import PlannedState


def check_suits(plan: Plan | StrategySpec, model: nn.Module) -> None:
    if isinstance(plan, Plan):
        plan_cache.check_suits(plan, model)


def planned_steps(
    model: nn.Module,
    optimizers: list[Optimizer],
    outside: list[ShardedParam],
    weight_source: WeightSource,
    plan: Plan | StrategySpec,
    comm: Communicator,
    device: torch.device,
    options: Options,
    randomness: Randomness,
) -> GraphSteps:
    """Until the first step applies a plan, the state is sharded as under ZeRO-3."""
    request = Request(
        memory=None if options.memory is None else parse_bytes(options.memory),
        micro_batches=options.micro_batches,
        recompute=options.recompute,
        schedule=None if options.schedule is None else Schedule.named(options.schedule),
        cuts=None if options.cuts is None else tuple(options.cuts),
    )
    initial_plan = Plan(Mesh.of(dp=1, fsdp=comm.world_size), True, True, True)
    axes = Axes(comm, None, None, None)
    state = PlannedState(model, optimizers, outside, weight_source, initial_plan, axes, device, None)
    return GraphSteps(GraphEngine(state), plan, request, optimizers, options.compute_dtype, randomness)

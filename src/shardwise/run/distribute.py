"""The one line that shards a model."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise import presets
from shardwise.comm import DEFAULT_TIMEOUT
from shardwise.comm.communicator import Communicator
from shardwise.comm.connect import check_request, connect
from shardwise.cost import parse_bytes
from shardwise.drivers.hooks import HookDriver
from shardwise.drivers.programs import ProgramDriver
from shardwise.errors import ShardwiseError, UsageError
from shardwise.flow.schedules import Schedule
from shardwise.layout import Mesh
from shardwise.plan import PIPELINE, Plan
from shardwise.planner.planning import Request
from shardwise.presets import Outline
from shardwise.run.eager import EagerSteps
from shardwise.run.graphs import solving
from shardwise.run.graphs.steps import PlannedSteps
from shardwise.run.randomness import Randomness, default_seed
from shardwise.run.run import Run
from shardwise.run.stepping import is_distributed
from shardwise.store import intake
from shardwise.store.axes import Axes
from shardwise.store.origin import Origin
from shardwise.store.planned import PlannedStore
from shardwise.store.store import Store
from shardwise.sync import Policy, policies

_COMPUTE_DTYPES = {None: None, "fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def distribute(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    strategy: str | os.PathLike[str] | Plan | None = None,
    *,
    backend: str | None = None,
    micro_batches: int | None = None,
    schedule: str | None = None,
    cuts: Sequence[str] | None = None,
    memory: str | int | None = None,
    recompute: bool | None = None,
    precision: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    init: Callable[[nn.Module], object] | None = None,
    sync: Policy | str | None = None,
    seed: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Run:
    """Shards `model` in place, on its device and from rank 0's weights. Every rank must call it.

    Args:
        optimizer: One, a list, or none. It keeps working, as does one built afterwards.
        strategy: "ddp", "zero1", "zero2", "zero3" (or "fsdp"), axes such as "fsdp=*,tp=2,pp=2", "auto",
            or a `Plan` or its file. By default the launcher's `--strategy`, else "zero3", or "ddp" if
            there is a `sync`.
        backend: As for `connect`.
        micro_batches: Into how many parts `Run.backward` splits a batch, for memory or a pipeline.
            By default one, or under a graph strategy as many as are best and provably exact.
        schedule: The pipeline's: "gpipe", "1f1b", "interleaved" or "zero-bubble". By default the quickest.
        cuts: The module at which each pipeline stage but the first begins. By default they are balanced.
        memory: What each rank may hold under a graph strategy, such as "40GiB". By default all it has.
        recompute: Whether blocks run again in backward, in place of keeping their activations. By default
            a graph strategy recomputes as few as let it fit.
        precision: "fp32", "bf16" or "fp16": the type to compute in, with fp32 master weights.
            By default the model's own types.
        weights: Safetensors to load straight into the shards: a file, or a folder as `export` writes it.
        init: For a model built on `meta`: initialises one module, as for `Module.apply`.
            By default the model's own way.
        sync: How replicas agree over a slow link: a policy from `sw.sync`, or the preset "high_bandwidth"
            or "low_bandwidth".
        seed: For dropout and the like. By default it follows from the state of rank 0's generator.
        timeout: Seconds that a rank waits for the others before it says who is missing.
    """
    given: Any = optimizer or []
    optimizers: list[Optimizer] = list(given) if isinstance(given, list | tuple) else [given]
    _check_arguments(model, optimizers, precision, seed)
    check_request(backend, timeout)
    policy = None if sync is None else policies.resolve(sync)
    request = _request(micro_batches, schedule, cuts, memory, recompute)
    if not isinstance(strategy, str | os.PathLike | Plan | None):
        raise UsageError(f"strategy must be a name such as 'zero3', or a Plan, not {strategy!r}.")
    presets.parse_strategy(strategy or "ddp", 1)  # A misspelling need not wait for the other ranks.

    comm = connect(backend, timeout=timeout)
    try:
        plan = _choose_plan(strategy, comm.world_size, "ddp" if policy else presets.DEFAULT)
        settings = {"strategy": plan, "precision": precision, "sync": policy} | vars(request)
        intake.check_alike(
            comm,
            {k: str(v) for k, v in settings.items()},
            "Pass sw.distribute the same arguments on every rank.",
        )
        _check_combination(plan, request, policy, comm.world_size)
        facts = intake.facts_of(model, optimizers)
        intake.check_alike(comm, facts, "Build the same model on every rank.")
        if isinstance(plan, Plan) and plan.is_solved:
            solving.check_suits(plan, model)
        seed = comm.exchange(default_seed(facts) if seed is None else seed, "distribute()")[0]
        device = _choose_device(model, comm)
        origin = Origin(model, weights, init, seed, comm)
    except ShardwiseError:
        comm.close()
        raise

    intake.move(model, optimizers, device, precision)
    compute_dtype, randomness = _COMPUTE_DTYPES[precision], Randomness(seed, comm.rank, device)
    if isinstance(plan, Outline) or plan.is_solved:
        resting = Plan(Mesh.of(dp=1, fsdp=comm.world_size), True, True, True)
        planned = PlannedStore(model, optimizers, origin, resting, Axes(comm, None, None, None), device, None)
        steps = PlannedSteps(ProgramDriver(planned), plan, request, optimizers, compute_dtype, randomness)
        return Run(steps, optimizers, randomness)
    store = Store(
        model,
        optimizers,
        origin,
        plan,
        Axes.open(comm, plan.mesh, device, timeout),
        device,
        compute_dtype,
        policy,
    )
    control = comm.split(0)  # Its small messages must not queue behind the parameters.
    assert control is not None
    driver = HookDriver(store, control, compute_dtype)
    return Run(EagerSteps(driver, micro_batches or 1, randomness), optimizers, randomness)


def _request(
    micro_batches: int | None,
    schedule: str | None,
    cuts: Sequence[str] | None,
    memory: str | int | None,
    recompute: bool | None,
) -> Request:
    if micro_batches is not None and (not isinstance(micro_batches, int) or micro_batches < 1):
        raise UsageError(f"micro_batches must be a positive integer, not {micro_batches!r}.")
    if not isinstance(recompute, bool | None):
        raise UsageError(f"recompute must be True, False or None, not {recompute!r}.")
    return Request(
        memory=None if memory is None else parse_bytes(memory),
        micro_batches=micro_batches,
        recompute=recompute,
        schedule=None if schedule is None else Schedule.named(schedule),
        cuts=None if cuts is None else (cuts,) if isinstance(cuts, str) else tuple(cuts),
    )


def _check_combination(plan: Plan | Outline, request: Request, policy: Policy | None, ranks: int) -> None:
    """Refuses what a strategy cannot honour. One rank takes any argument, so that a script runs alone."""
    is_graph = isinstance(plan, Outline) or plan.is_solved
    if policy and is_graph:
        raise UsageError(
            f"{policy} works on whole replicas, and the strategy {plan} splits the computation. "
            "Use a data-parallel strategy, or drop sync=."
        )
    if policy and isinstance(plan, Plan):
        policies.check_plan(policy, plan)
    has_pipeline = isinstance(plan, Outline) and (plan.mesh is None or plan.mesh.names[0] == PIPELINE)
    honoured = {"schedule": has_pipeline, "cuts": has_pipeline}
    honoured |= dict.fromkeys(("memory", "recompute"), isinstance(plan, Outline))
    for name, is_honoured in honoured.items():
        if getattr(request, name) and not is_honoured and ranks > 1:
            raise UsageError(
                f"{name}= is for the planner to use, and the strategy {plan} leaves it no such choice. "
                f"Drop it, or use strategy='auto'{' or an axis pp' if name in ('schedule', 'cuts') else ''}."
            )


def _check_arguments(
    model: object, optimizers: Sequence[object], precision: str | None, seed: object
) -> None:
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise UsageError(
            f"sw.distribute needs an nn.Module with parameters, and got a {type(model).__name__} without."
        )
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            hint = " Pass the strategy as strategy=." if isinstance(optimizer, str) else ""
            raise UsageError(
                f"optimizer must be a torch optimizer or a list of them, not {optimizer!r}.{hint}"
            )
    if precision not in _COMPUTE_DTYPES:
        raise UsageError(f"Unknown precision {precision!r}. Use 'fp32', 'bf16' or 'fp16'.")
    if precision and any(parameter.dtype == torch.float64 for parameter in model.parameters()):
        raise UsageError(
            f"precision={precision!r} needs fp32 master weights, not fp64. Call model.float() first."
        )
    if not isinstance(seed, int | None):
        raise UsageError(f"seed must be an integer, not {seed!r}.")
    intake.check_model(model)
    if is_distributed(model.parameters()):
        raise UsageError("This model is already distributed. Use its Run, or close that first.")


def _choose_plan(
    strategy: str | os.PathLike[str] | Plan | None, world_size: int, default: str
) -> Plan | Outline:
    launched = os.environ.get("SHARDWISE_STRATEGY")
    plan = presets.parse_strategy((launched or default) if strategy is None else strategy, world_size)
    if launched and presets.parse_strategy(launched, world_size) != plan:
        raise UsageError(
            f"The script asks for strategy {str(strategy)!r}, but the launcher for {launched!r}. "
            "Drop one of the two."
        )
    return plan


def _choose_device(model: nn.Module, comm: Communicator) -> torch.device:
    """The backend's own, except that a CPU backend also serves a model that is already on a GPU."""
    current = next(model.parameters()).device
    return current if comm.device.type == "cpu" and current.type == "cuda" else comm.device

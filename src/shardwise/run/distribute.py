"""The one line that shards a model."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.comm import DEFAULT_TIMEOUT, heap
from shardwise.comm.communicator import Communicator
from shardwise.comm.connect import check_cpu_is_meant, check_request, connect
from shardwise.drivers import norms
from shardwise.drivers.hooks import HookDriver
from shardwise.errors import ShardwiseError
from shardwise.plan import Plan
from shardwise.run import arguments, stepping
from shardwise.run.adapting import adapt
from shardwise.run.arguments import Options
from shardwise.run.eager import EagerSteps
from shardwise.run.randomness import Randomness, default_seed
from shardwise.run.run import Run
from shardwise.run.thrift import is_crowded
from shardwise.store import intake
from shardwise.store.axes import Axes, start_torch_distributed
from shardwise.store.origin import Origin
from shardwise.store.store import Store
from shardwise.sync import Policy, policies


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
    offload: bool = False,
    precision: str | None = None,
    batch_norm: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    init: Callable[[nn.Module], object] | None = None,
    sync: Policy | str | None = None,
    seed: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Run:
    """Shards `model` in place, on its device and from rank 0's weights. Every rank must call it.

    Args:
        optimizer: One, a list, or none. It keeps working, as does one built afterwards. Its parameters
            outside the model, such as a learned temperature, are trained and saved too.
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
        offload: Keeps parameters, gradients and optimizer state in host memory, and steps them there.
            A GPU then holds only the blocks in use.
        precision: "fp32", "bf16" or "fp16": the type to compute in, with fp32 master weights.
            By default the model's own types.
        batch_norm: Under a data-parallel strategy: "global" for the statistics of the global batch, or
            "local" for each rank's own. By default "local" with a warning, or "global" for a SyncBatchNorm.
        weights: Safetensors to load straight into the shards: a file, or a folder as `export` writes it.
        init: For a model built on `meta`: initialises one module, as for `Module.apply`.
            By default the model's own way.
        sync: How replicas agree over a slow link: a policy from `sw.sync`, or the preset "high_bandwidth"
            or "low_bandwidth".
        seed: For dropout and the like. By default it follows from rank 0's generator and model.
        timeout: Seconds that a rank waits for the others before it says who is missing.
    """
    given: Any = optimizer or []
    optimizers: list[Optimizer] = list(given) if isinstance(given, list | tuple) else [given]
    policy = None if sync is None else policies.resolve(sync)
    options = Options(
        micro_batches, schedule, cuts, memory, recompute, offload, precision, batch_norm, policy
    )
    arguments.check_arguments(model, optimizers, strategy, seed, options)
    check_request(backend, timeout)

    comm = connect(backend, timeout=timeout)
    try:
        plan, device = arguments.choose_plan(strategy, comm.world_size, options), _choose_device(model, comm)
        if device.type == "cpu":
            check_cpu_is_meant(backend)
        settings = {name: str(value) for name, value in ({"strategy": plan} | vars(options)).items()}
        intake.check_alike(comm, settings, "Pass sw.distribute the same arguments on every rank.")
        arguments.check_combination(plan, options, comm.world_size, device)
        outside = arguments.find_outside(model, optimizers, policy)
        facts = intake.facts_of(model, optimizers, outside)
        intake.check_alike(comm, facts, "Build the same model on every rank.")
        if arguments.is_graph_strategy(plan):
            from shardwise.run import planned  # The planner takes a while to import.

            planned.check_suits(plan, model)
        seed = comm.exchange(default_seed(model) if seed is None else seed, "distribute()")[0]
        origin = Origin(model, weights, init, seed, comm)
    except ShardwiseError:
        comm.close()
        raise

    stepping.release(model.parameters())
    home = torch.device("cpu") if offload else device
    if home.type == "cpu" and is_crowded(model, plan, comm):
        heap.stop_keeping()
    intake.move(model, optimizers, home, precision)
    for norm in norms.find_norms(model):
        norms.make_plain(norm)
    randomness = Randomness(seed, comm.rank, device)
    start_torch_distributed(comm, home, timeout)
    if arguments.is_graph_strategy(plan):
        steps = planned.planned_steps(
            model, optimizers, outside, origin, plan, comm, device, options, randomness
        )
        return Run(steps, optimizers, randomness)
    assert isinstance(plan, Plan)
    axes = Axes.open(comm, plan.mesh, home)
    store = Store(
        model, optimizers, outside, origin, plan, axes, device, options.compute_dtype, policy, offload
    )
    control = comm.split(0)  # Its small messages must not queue behind the parameters.
    assert control is not None
    driver = HookDriver(store, control, options.compute_dtype, micro_batches or 1)
    adapt(driver, options)
    watches_norms = batch_norm == "global" and comm.world_size > 1
    return Run(EagerSteps(driver, micro_batches or 1, randomness, watches_norms), optimizers, randomness)


def _choose_device(model: nn.Module, comm: Communicator) -> torch.device:
    """The backend's own, except that a CPU backend also serves a model that is already on a GPU."""
    current = next(model.parameters()).device
    return current if comm.device.type == "cpu" and current.type == "cuda" else comm.device

"""`distribute`: checks its arguments, shards the model, and builds its engine and `Run`."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import psutil
import torch
from torch import nn
from torch.optim import Optimizer

from shardwise._utils import host
from shardwise._utils.host import total_memory
from shardwise._utils.units import parse_bytes
from shardwise.comm import DEFAULT_TIMEOUT
from shardwise.comm.communicator import Communicator
from shardwise.comm.connect import check_cpu_is_meant, check_request, connect
from shardwise.eager.batch_norm import find_norms, make_plain
from shardwise.eager.engine import EagerEngine
from shardwise.eager.recompute import recomputable_blocks
from shardwise.eager.steps import EagerSteps
from shardwise.engine.compiler import check_compiler, watch_compilations
from shardwise.engine.rng import Randomness, default_seed
from shardwise.errors import ShardwiseError, ShardwiseWarning
from shardwise.fused_loss.heads import HeadSizes
from shardwise.init import WeightSource
from shardwise.init.move import ModelMove
from shardwise.plan import Plan
from shardwise.plan.presets import StrategySpec
from shardwise.run import callbacks, config, optimizer_hooks
from shardwise.run.config import Options
from shardwise.run.run import Run
from shardwise.state import model_checks
from shardwise.state.quantised import QuantisedWeights
from shardwise.state.sharded_state import ShardedState
from shardwise.state.sharding import Axes, start_torch_distributed
from shardwise.sync import Policy, policies

if TYPE_CHECKING:
    from shardwise.graph.execute.steps import GraphSteps


def apply_module_options(engine: EagerEngine, options: Options, randomness: Randomness) -> None:
    """Applies `batch`, `batch_norm`, `dropout`, `recompute` and `compile` under a data-parallel strategy."""
    model, ranks = engine.state.model, engine.state.axes.everyone.world_size
    norms, has_micro_batches = find_norms(model), (options.micro_batches or 1) > 1
    global_norms = {
        norm: name
        for norm, name in norms.items()
        if (options.batch_norm or ("global" if isinstance(norm, nn.SyncBatchNorm) else options.batch))
        == "global"
    }
    blocks = recomputable_blocks(model) if options.compile or options.recompute else []
    heads = engine.deferring.sizes if engine.deferring else None
    if options.compile:
        engine.overrides.compile(_without_heads(blocks or [model], heads))
    if ranks > 1:  # First, so that a local block does not take the joined rows for a global batch.
        engine.overrides.join_rows_for(global_norms)
    if options.batch == "global" and (ranks > 1 or has_micro_batches):
        engine.overrides.use_local_blocks(
            lambda: randomness.seed,
            norms.keys() - global_norms.keys(),
            has_global_dropout=options.dropout == "global",
        )
    if options.batch == "local" and global_norms and has_micro_batches:
        _warn(
            f"{next(iter(norms.values()))} is a BatchNorm, whose statistics will be those of a micro-batch. "
            "For the single-device result drop micro_batches=. To accept this, pass batch_norm='local'."
        )
    for name, module in model.named_modules() if ranks > 1 and options.batch == "local" else ():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            _warn(
                f"{name or 'The model'} has max_norm, so each rank rewrites the rows that it looks up, and "
                "their weights drift apart. Drop batch='local', or call renorm_ after each step."
            )
    if options.recompute:
        engine.overrides.recompute(
            _without_heads(blocks, heads), is_selective=options.recompute == "selective"
        )
        if not blocks:
            _warn(
                f"recompute={options.recompute!r} saves nothing, since the model has no blocks. Group its "
                "layers in modules."
            )


def _without_heads(modules: Iterable[nn.Module], heads: HeadSizes | None) -> Iterator[nn.Module]:
    """In place of one that has a head, its own blocks."""
    for module in modules:
        if heads and heads.is_in(module):
            yield from _without_heads(recomputable_blocks(module), heads)
        else:
            yield module


def _warn(text: str) -> None:
    warnings.warn(text, ShardwiseWarning, stacklevel=4)


_COPIES = 4  # Of a trained weight: itself, its gradient, and Adam's two moments.
_PRESSURE_THRESHOLD = 1 / 4


def has_memory_pressure(model: nn.Module, plan: Plan | StrategySpec, comm: Communicator) -> bool:
    """Whether a model leaves a host so little room that memory matters more than speed."""
    state_bytes = sum(each.nbytes * (_COPIES if each.requires_grad else 1) for each in model.parameters())
    is_sharded = isinstance(plan, StrategySpec) or plan.shards_optimizer or bool(plan.parameters)
    own_bytes = state_bytes / comm.world_size if is_sharded else state_bytes
    return own_bytes > _PRESSURE_THRESHOLD * min([total_memory() / comm.ranks_on_host, *_process_limits()])


def _process_limits() -> list[int]:
    """Those of `ulimit -d` and `ulimit -v`, less what the process has mapped already."""
    if not hasattr(psutil, "RLIMIT_DATA"):
        return []
    process = psutil.Process()
    mapped = process.memory_info()
    limits = ((psutil.RLIMIT_DATA, mapped.data), (psutil.RLIMIT_AS, mapped.vms))
    return [most - used for kind, used in limits if (most := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY]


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
    recompute: bool | Literal["selective"] | None = None,
    offload: bool = False,
    precision: str | None = None,
    compile: bool = False,
    fuse_loss: bool | None = None,
    batch: str | None = None,
    batch_norm: str | None = None,
    dropout: str | None = None,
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
        strategy: "ddp", "zero1", "zero2", "zero3" (or "fsdp"), axes such as "fsdp=*,tp=2,pp=2" or
            "ep=8,cp=2", "auto", or a `Plan` or its file. By default the launcher's `--strategy`, else
            "zero3", or "ddp" if there is a `sync`.
        backend: As for `connect`.
        micro_batches: Into how many parts `Run.backward` splits a batch, for memory or a pipeline.
            By default one, or under a graph strategy as many as are best and provably exact.
        schedule: The pipeline's: "gpipe", "1f1b", "interleaved" or "zero-bubble". By default the quickest.
        cuts: The module at which each pipeline stage but the first begins. By default they are balanced.
        memory: What each rank may hold under a graph strategy, such as "40GiB". By default what it has for
            tensors, which on a GPU leaves room for CUDA, NCCL and the allocator.
        recompute: Whether blocks run again in backward, in place of keeping their activations. With
            "selective" they keep the results of matrix products, convolutions and attention, and run only
            the rest again. By default a graph strategy recomputes as little as lets it fit.
        offload: Keeps parameters, gradients and optimizer state in host memory, and steps them there.
            A GPU then holds only the blocks in use.
        precision: "fp32", "bf16" or "fp16": the type to compute in, with fp32 master weights.
            By default the model's own types.
        compile: Compiles what each rank runs, with Inductor.
        fuse_loss: Whether a linear layer and its cross-entropy run as one, in chunks of rows, so that the
            logits are computed only if the script reads them. By default where those are large.
        batch: "global" for one device's value of whatever is computed from a batch, or "local" for plain
            tensors of each rank's own rows, whose losses are averaged. By default "global", except under
            local SGD.
        batch_norm: "global" for the statistics of the global batch, or "local" for each rank's own. By
            default as `batch`, or "global" for a SyncBatchNorm.
        dropout: "global" for the masks that one device would draw. By default each rank draws its own,
            which is faster.
        weights: Safetensors to load straight into the shards: a file, or a folder as `export` writes it.
            Either may be a URL.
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
        micro_batches,
        schedule,
        cuts,
        memory,
        recompute,
        offload,
        precision,
        batch,
        batch_norm,
        dropout,
        policy,
        fuse_loss,
        compile,
    )
    config.check_arguments(model, optimizers, strategy, seed, options)
    check_request(backend, timeout)

    comm = connect(backend, timeout=timeout)
    try:
        plan, device = config.choose_plan(strategy, comm.world_size, options), _choose_device(model, comm)
        if device.type == "cpu":
            check_cpu_is_meant(backend)
        settings = {name: str(value) for name, value in ({"strategy": plan} | vars(options)).items()}
        model_checks.check_alike(comm, settings, "Pass sw.distribute the same arguments on every rank.")
        config.check_combination(plan, options, comm.world_size, device)
        if comm.backend == "threads":  # Torch compiles nothing under the mode that gives each its generator.
            options.compile = False
        if options.compile:
            check_compiler(comm, device)
            watch_compilations(comm.rank)
        config.check_norms(model, options, comm.world_size)
        outside = config.find_outside(model, optimizers, policy)
        facts = model_checks.describe_model(model, optimizers, outside)
        model_checks.check_alike(comm, facts, "Build the same model on every rank.")
        config.check_quantised(model, plan, options, device)
        QuantisedWeights(model).check_alike(comm)
        if isinstance(plan, Plan) and plan.is_solved:
            from shardwise.graph.execute import plan_cache  # The planner takes a while to import.

            plan_cache.check_suits(plan, model)
        is_seeded = seed is not None
        seed = comm.exchange(default_seed(model) if seed is None else seed, "distribute()")[0]
        weight_source = WeightSource(model, weights, init, seed, comm)
    except ShardwiseError:
        comm.close()
        raise

    optimizer_hooks.release_outside(model.parameters())
    storage_device = torch.device("cpu") if offload else device
    if storage_device.type == "cpu" and has_memory_pressure(model, plan, comm):
        host.stop_keeping_freed_blocks()
    is_sharded = not isinstance(plan, Plan) or config.is_graph_strategy(plan) or plan.shards_optimizer
    move = ModelMove(model, optimizers, storage_device, precision, is_sharded=is_sharded)
    for norm in find_norms(model):
        make_plain(norm)
    randomness = Randomness(seed, comm.rank, device, is_seeded=is_seeded)
    start_torch_distributed(comm, storage_device, timeout)
    if config.is_graph_strategy(plan):
        state = ShardedState(model, optimizers, outside, weight_source, move, 3, Axes(comm), device)
        steps: EagerSteps | GraphSteps = _graph_steps(state, plan, optimizers, options, randomness)
    else:
        assert isinstance(plan, Plan)
        axes = Axes.data_parallel(comm, plan.mesh, storage_device)
        zero = plan.shards_optimizer + plan.shards_gradients + plan.shards_parameters
        state = ShardedState(
            model, optimizers, outside, weight_source, move, zero, axes, device, policy, offload
        )
        control = comm.split(0)  # Its small messages must not queue behind the parameters.
        assert control is not None
        engine = EagerEngine(
            state, control, options.compute_dtype, micro_batches or 1, HeadSizes.of(model, fuse_loss)
        )
        for callback in callbacks.registered:
            callback.adjust_options(options)
        apply_module_options(engine, options, randomness)
        steps = EagerSteps(engine, plan, micro_batches or 1, randomness, is_global=options.batch == "global")
        if options.checks_rows and comm.world_size > 1:
            steps.check_rows_once(allows_norms=batch_norm is not None)
    run = Run(steps, optimizers, randomness)
    for callback in callbacks.registered:
        callback.after_distribute(run, model, optimizers, options)
    return run


def _graph_steps(
    state: ShardedState,
    plan: Plan | StrategySpec,
    optimizers: Sequence[Optimizer],
    options: Options,
    randomness: Randomness,
) -> "GraphSteps":
    from shardwise.graph.execute.engine import GraphEngine
    from shardwise.graph.execute.steps import GraphSteps
    from shardwise.graph.pipeline_schedules import Schedule
    from shardwise.planner.request import Request

    request = Request(
        memory=None if options.memory is None else parse_bytes(options.memory),
        micro_batches=options.micro_batches,
        recompute=options.recompute,
        schedule=None if options.schedule is None else Schedule.named(options.schedule),
        cuts=None if options.cuts is None else tuple(options.cuts),
    )
    heads = HeadSizes.of(state.model, options.fuse_loss)
    return GraphSteps(
        GraphEngine(state, compiles=options.compile),
        plan,
        request,
        optimizers,
        options.compute_dtype,
        randomness,
        heads,
    )


def _choose_device(model: nn.Module, comm: Communicator) -> torch.device:
    """The backend's own, except that a CPU backend also serves a model that is already on a GPU."""
    current = next(model.parameters()).device
    return current if comm.device.type == "cpu" and current.type == "cuda" else comm.device

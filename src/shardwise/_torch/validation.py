"""What checking rules needs of torch's internals: its own test inputs, and DTensor's own rules."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._op_schema import OpSchema

from shardwise._torch.operators import Operator
from shardwise._torch.tree import leaves
from shardwise._utils import rng

# --- Torch's test inputs (OpInfo), and the ATen calls that running them makes ---

T = TypeVar("T")
Example: TypeAlias = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

_DTYPES = (torch.float64, torch.float32, torch.int64, torch.bool, torch.complex128)
_SLOW = ("grid_sampler_3d",)  # a quarter of the time of all the entries together, and it has no rule


@contextlib.contextmanager
def cpu_kernels(kernels: Mapping[Operator, Callable[..., Any]]) -> Iterator[None]:
    """Temporarily registers kernels for ATen operators that have none on the CPU."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for op, kernel in kernels.items():
            library.impl(op, kernel, "CPU")
        yield


class OpInfoEntry:
    """What OpInfo says of one public function, or of one variant of it."""

    def __init__(self, info: Any) -> None:
        self._info = info
        name = info.name.removeprefix("nn.functional.").replace(".", "_")
        # A variant's name often is the only clue to its operator: `interpolate`'s "bilinear".
        variants = [f"{name}_{info.variant_test_name}"] if info.variant_test_name else []
        aliases = [alias.name for alias in info.aliases]
        self.names: list[str] = [name, info.aten_name or name, *aliases, *variants]

    def examples(self, limit: int) -> Iterator[Example]:
        """Up to `limit` calls, which are the same whatever ran before."""
        info = self._info
        dtype = next((d for d in _DTYPES if d in info.supported_dtypes("cpu")), None)
        if dtype is None:
            return
        learns = info.supports_autograd and dtype.is_floating_point
        with _sparing_global_state():
            rng.seed_all([torch.default_generator, *rng.PYTHON_AND_NUMPY], 0)
            samples = info.sample_inputs("cpu", dtype, requires_grad=learns, set_seed=False)
            for sample in itertools.islice(samples, limit):
                yield info, (sample.input, *sample.args), sample.kwargs


def opinfo_entries() -> list[OpInfoEntry]:
    with _sparing_global_state():
        from torch.testing._internal.common_methods_invocations import op_db

    return [OpInfoEntry(info) for info in op_db if info.name not in _SLOW]


def quietly(function: Callable[[], T]) -> T:
    """Calls `function` with no warnings shown.

    Torch's C++ warnings go straight to stderr unless some tensor method is on the stack to collect
    them, and a call through `torch.ops` is none. `apply_` is one that calls back into Python.
    """
    results: list[T] = []

    def call(element: float) -> float:
        results.append(function())
        return element

    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1).apply_(call)
    return results[0]


@contextlib.contextmanager
def _sparing_global_state() -> Iterator[None]:
    """Torch's test suite reseeds every generator, and importing it freezes `torch.backends`."""
    flags = torch.backends.flags_frozen.__globals__
    saved = flags["__allow_nonbracketed_mutation_flag"]
    try:
        with rng.fork([rng.cpu_generator(), *rng.PYTHON_AND_NUMPY]):
            yield
    finally:
        flags["__allow_nonbracketed_mutation_flag"] = saved


# --- What DTensor would do with a call, asked without a process group ---


def dtensor_has_rule(op: Operator) -> bool:
    """Whether DTensor runs `op` by a rule. A few operators have handlers that communicate instead."""
    dispatcher = DTensor._op_dispatcher
    tables = dispatcher.sharding_propagator
    ruled = (tables.op_strategy_funcs, tables.op_single_dim_strategy_funcs, tables.op_to_rules)
    return any(op in table for table in ruled) and op not in dispatcher._custom_op_handlers


def dtensor_operand(shape: Sequence[int], dtype: torch.dtype, placement: Placement, ranks: int) -> object:
    """Stands for a tensor in the arguments of `dtensor_propagate`."""
    strides = torch.empty(shape, device="meta").stride()
    return DTensorSpec(_mesh(ranks), (placement,), TensorMeta(torch.Size(shape), strides, dtype))


def dtensor_propagate(
    op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Placement], list[Placement]]:
    """How DTensor would place the operands before it runs `op` locally, and what it calls the results."""
    propagator = DTensor._op_dispatcher.sharding_propagator
    schema = OpSchema(
        op,
        tuple(args),
        kwargs,
        schema_info=propagator.op_to_schema_info.get(op)
        or propagator.op_to_schema_info_for_single_dim_strategy.get(op),
    )
    sharding = propagator.propagate_op_sharding_non_cached(schema)
    wanted = sharding.redistribute_schema if sharding.needs_redistribute else schema
    assert wanted is not None
    operands = [wanted.args_schema, wanted.kwargs_schema]
    return _placements(operands), _placements(sharding.output_spec)


def _placements(value: Any) -> list[Placement]:
    return [leaf.placements[0] for leaf in leaves(value) if isinstance(leaf, DTensorSpec)]


@functools.cache
def _mesh(ranks: int) -> DeviceMesh:
    return DeviceMesh("cpu", list(range(ranks)), _init_backend=False, _rank=0)

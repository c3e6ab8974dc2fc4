"""Fake tensors, `make_fx`, decompositions and the dispatcher, as far as capture needs them."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, fx
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch.distributions import Distribution
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from shardwise._torch.operators import Operator
from shardwise._utils.host import no_collection

__all__ = [
    "NO_FAKE_KERNEL",
    "READS_VALUE",
    "SHAPE_FROM_VALUES",
    "TURN",
    "Fakes",
    "OpOverload",
    "Tape",
    "TorchDispatchMode",
    "attention_operators",
    "backward_number",
    "fake_device",
    "forward_number",
    "imitate",
    "is_fake",
    "overriding",
    "run_backward",
    "tensor_tables",
    "trace",
    "untraced",
]

READS_VALUE = (fake_tensor.DataDependentOutputException, GuardOnDataDependentSymNode)
NO_FAKE_KERNEL = (fake_tensor.UnsupportedOperatorException,)
SHAPE_FROM_VALUES = (fake_tensor.DynamicOutputShapeException,)

# Tracing sets process-wide flags, so ranks that are threads trace one at a time.
TURN = threading.RLock()

untraced = _disable_current_modes


class Fakes:
    """One capture's fake tensors, and what tracing assumed about their sizes."""

    def __init__(self, symbolic: bool) -> None:
        # By default a value read from a tensor becomes a symbol, which no plan could price.
        self._env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self.mode = fake_tensor.FakeTensorMode(
            shape_env=self._env if symbolic else None,
            allow_fallback_kernels=False,  # they allocate real tensors, and guess shapes from zeros
        )

    def tensor(self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
        with untraced(), self.mode:
            return torch.empty(shape, dtype=dtype, device=device)

    def size(self, name: str, example: int) -> tuple[Any, sympy.Expr]:
        """A size that may vary, and its symbol. It is never tied to another that happens to be equal."""
        symbol = self._env.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
        return self._env.create_symintnode(symbol, hint=example), symbol

    def assumptions(self) -> list[sympy.Basic]:
        """Every condition on the symbols that the traced path depends on."""
        env = self._env
        found: list[Any] = []
        for symbol, bounds in env.var_to_range.items():
            found.append(symbol >= bounds.lower)
            if isinstance(bounds.upper, sympy.Integer):
                found.append(symbol <= bounds.upper)
        found += [guard.expr for guard in env.guards]
        found += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
        found += [sympy.Eq(symbol, value) for symbol, value in env.replacements.items()]
        return [condition for condition in dict.fromkeys(found) if condition is not sympy.true]

    def owns(self, tensor: Tensor) -> bool:
        return isinstance(tensor, fake_tensor.FakeTensor) and tensor.fake_mode is self.mode


class Tape:
    """The graph that `make_fx` is writing."""

    def __init__(self) -> None:
        mode = proxy_tensor.get_proxy_mode()
        assert mode is not None
        self._tracer = mode.tracer
        self.graph: fx.Graph = self._tracer.graph

    def add_input(self, name: str, fake: Tensor) -> fx.Node:
        """Makes `fake` an input. This may happen at any point of the trace."""
        proxy = self._tracer.create_proxy("placeholder", name, (), {})
        with untraced():
            proxy_tensor.track_tensor_tree(fake, proxy, constant=None, tracer=self._tracer)
        proxy.node.target = proxy.node.name  # `name` need not be an identifier
        return proxy.node


def trace(function: Callable[[Tape], Sequence[Any]], fakes: Fakes) -> fx.GraphModule:
    """The operators that `function` runs. It takes its inputs from the tape."""
    with (
        TURN,
        _compiling(),
        no_collection(),  # Almost all that a trace allocates lives to its end.
        _no_logged_tracebacks(),
        _use_lazy_graph_module(True),  # nothing runs the graph's Python source, so do not generate it
        torch.autograd.grad_mode._force_original_view_tracking(
            True
        ),  # else `as_strided`, which no rule can shard
        fakes.mode,
        # This makes `dropout` one operator, and replaces `native_batch_norm`, whose schema hides
        # that it writes to the running statistics, with `_native_batch_norm_legit`.
        enable_python_dispatcher(),
    ):
        return proxy_tensor.make_fx(lambda: list(function(Tape())))()


@contextmanager
def _no_logged_tracebacks() -> Iterator[None]:
    """A fake tensor logs a page of torch's own frames before it raises an error that capture explains."""
    disabled, fake_tensor.log.disabled = fake_tensor.log.disabled, True
    try:
        yield
    finally:
        fake_tensor.log.disabled = disabled


@contextmanager
def _compiling() -> Iterator[None]:
    """Libraries ask `torch.compiler.is_compiling()` before they branch on a tensor's values."""
    before = torch.compiler._is_compiling_flag, Distribution._validate_args
    with torch.compiler.set_stance("force_eager"):  # trace through `torch.compile`
        # Distributions do not ask. As under `torch.compile`, they skip checking their arguments.
        torch.compiler._is_compiling_flag, Distribution._validate_args = True, False
        try:
            yield
        finally:
            torch.compiler._is_compiling_flag, Distribution._validate_args = before


@contextmanager
def overriding(op: OpOverload, kernel: Callable[..., Any]) -> Iterator[None]:
    """Traces the composite `op` as `kernel(original, ...)`, even where torch's own code calls it."""
    key = DispatchKey.CompositeImplicitAutograd
    before = dict(op.py_kernels)
    original = before.get(key, partial(op._op_dk, key))
    for each in {key} | ({DispatchKey.Autograd} & before.keys()):
        op.py_kernels[each] = partial(kernel, original)
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels.clear()
        op.py_kernels.update(before)
        op._dispatch_cache.clear()


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def fake_device(tensor: Tensor) -> torch.device | None:
    """The device that a fake tensor claims, without a trip through every mode. None for a real one."""
    return tensor.fake_device if isinstance(tensor, fake_tensor.FakeTensor) else None


def run_backward(loss: Tensor) -> None:
    """`loss.backward()`, in this thread, and with function modes still on in hooks and custom backwards."""
    with torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
        torch.autograd.graph._engine_run_backward(
            (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )


def forward_number() -> int:
    """The number of the newest autograd node. Autograd makes an operator's node before running it."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def backward_number() -> int | None:
    """The number of the autograd node that is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def imitate(real: Tensor, fake: Tensor) -> None:
    """Gives `fake` what code can tell of `real` beyond its shape: class, tags and gradient hooks."""
    fake._is_param = isinstance(real, torch.nn.Parameter)
    for name, value in vars(real).items():
        if not name.startswith("_") and not hasattr(fake, name):
            setattr(fake, name, value)
    if real.requires_grad:
        fake.requires_grad_()
        for hook in (real._backward_hooks or {}).values():
            fake.register_hook(hook)


def attention_operators() -> tuple[OpOverload, OpOverload, OpOverload]:
    """CUDA's flash and memory-efficient attention, and the plain matrix form."""
    aten = torch.ops.aten
    return (
        aten._scaled_dot_product_flash_attention.default,
        aten._scaled_dot_product_efficient_attention.default,
        aten._scaled_dot_product_attention_math.default,
    )


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Where a module keeps its own parameters, its buffers and its other attributes."""
    return module._parameters, module._buffers, vars(module)


# --- Decompositions, and tracing a small function on a captured graph's fake values ---

Table = Mapping[Operator, Callable[..., Any]]


def torch_decompositions() -> Table:
    return {op: function for op, function in decomposition_table.items() if isinstance(op, Operator)}


def trace_function(function: Callable[..., Any], values: Sequence[Any], table: Table) -> fx.Graph:
    """The operators that `function(*values)` runs, with those in `table` decomposed.

    Raises if it would have to assume something new about a symbolic size, because the capture's guards
    are already fixed.
    """
    with TURN, contextlib.ExitStack() as stack:
        if mode := detect_fake_mode(values):
            stack.enter_context(mode)
            if mode.shape_env:
                stack.enter_context(mode.shape_env.error_on_new_guards())
        else:
            stack.enter_context(torch._subclasses.FakeTensorMode())
        stack.enter_context(_use_lazy_graph_module(True))
        stack.enter_context(enable_python_dispatcher())
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            graph: fx.Graph = make_fx(function, dict(table))(*values).graph
    return graph


def example(size: int | torch.SymInt) -> int:
    """What a symbolic size was at capture. Reading it adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint)

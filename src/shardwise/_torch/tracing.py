"""Fake tensors, `make_fx`, decompositions and the dispatcher, as far as capture needs them."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, fx
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import detect_fake_mode
from torch._subclasses import fake_tensor
from torch.distributions import Distribution
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from shardwise._torch.operators import Operator
from shardwise._utils.host import no_collection

__all__ = ["TorchDispatchMode"]

READS_VALUE = (fake_tensor.DataDependentOutputException, GuardOnDataDependentSymNode)
NO_FAKE_KERNEL = (fake_tensor.UnsupportedOperatorException,)
SHAPE_FROM_VALUES = (fake_tensor.DynamicOutputShapeException,)

# Tracing sets process-wide flags, so ranks that are threads trace one at a time.
TRACE_LOCK = threading.RLock()

untraced = _disable_current_modes

python_kernels: Any = enable_python_dispatcher
"""A context that makes `dropout` one operator, and replaces `native_batch_norm`, whose schema hides that it
writes to the running statistics, with `_native_batch_norm_legit`."""


def has_no_values(value: object) -> bool:
    """Whether it is a tensor on which an operator only works out shapes."""
    return isinstance(value, fake_tensor.FakeTensor) or (isinstance(value, torch.Tensor) and value.is_meta)


class UncompiledMode(TorchDispatchMode):
    """For use where nothing is compiled. Torch would turn its compiler off and on around each operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class Intercepting(TorchDispatchMode):
    """Inside this context, `handler(op, args, kwargs)` runs in place of every operator."""

    def __init__(self, handler: Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = handler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(op, args, kwargs or {})


class Fakes:
    """One capture's fake tensors, and what tracing assumed about their sizes."""

    def __init__(self, symbolic: bool) -> None:
        self.symbolic = symbolic
        # By default a value read from a tensor becomes a symbol, which no plan could price.
        self._env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self.mode = fake_tensor.FakeTensorMode(
            shape_env=self._env if symbolic else None,
            allow_fallback_kernels=False,  # they allocate real tensors, and guess shapes from zeros
        )

    def tensor(self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
        with untraced(), self.mode:
            return torch.empty(shape, dtype=dtype, device=device)

    def strided(
        self, shape: Sequence[Any], strides: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        with untraced(), self.mode:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def size(self, name: str, example: int) -> tuple[Any, sympy.Expr]:
        """A size that may vary, and its symbol. It is never tied to another that happens to be equal."""
        symbol = self._env.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
        return self._env.create_symintnode(symbol, hint=example), symbol

    def assumptions(self) -> tuple[sympy.Basic, ...]:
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
        return tuple(condition for condition in dict.fromkeys(found) if condition is not sympy.true)

    def owns(self, tensor: Tensor) -> bool:
        return isinstance(tensor, fake_tensor.FakeTensor) and tensor.fake_mode is self.mode


class Tracer:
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


@contextmanager
def as_when_traced() -> Iterator[None]:
    """Makes Python and torch take the paths that they take for tensors without values."""
    with (
        TRACE_LOCK,
        torch.compiler.set_stance("force_eager"),  # Traces through `torch.compile`.
        # Libraries ask `torch.compiler.is_compiling()` before they branch on a tensor's values.
        patch.object(torch.compiler, "_is_compiling_flag", True),
        # Distributions do not ask. As under `torch.compile`, they skip checking their arguments.
        patch.object(Distribution, "_validate_args", False),
        # A fake tensor logs a page of torch's own frames before it raises an error that capture explains.
        patch.object(fake_tensor.log, "disabled", True),
        no_collection(),  # Almost all that a trace allocates lives to its end.
        # Otherwise views are replayed with `as_strided`, which no rule can shard.
        torch.autograd.grad_mode._force_original_view_tracking(True),
    ):
        yield


def trace(function: Callable[[Tracer], Sequence[Any]], fakes: Fakes) -> fx.GraphModule:
    """The operators that `function` runs. It takes its inputs from the tracer."""
    # Nothing runs the graph's Python source, so it is not generated.
    with as_when_traced(), _use_lazy_graph_module(True), fakes.mode, python_kernels():
        return make_fx(lambda: list(function(Tracer())))()


@contextmanager
def overriding(op: Operator, kernel: Callable[..., Any]) -> Iterator[None]:
    """Traces the composite `op` as `kernel(original, ...)`, even where torch's own code calls it."""
    key = DispatchKey.CompositeImplicitAutograd
    original = op.py_kernels.get(key, partial(op._op_dk, key))
    keys = {key} | ({DispatchKey.Autograd} & op.py_kernels.keys())
    try:
        with patch.dict(op.py_kernels, dict.fromkeys(keys, partial(kernel, original))):
            op._dispatch_cache.clear()
            yield
    finally:
        op._dispatch_cache.clear()


def fake_tensors() -> fake_tensor.FakeTensorMode:
    """A context in which new tensors have no values, and operators give the shapes that a device would."""
    return fake_tensor.FakeTensorMode(allow_fallback_kernels=False)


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


def forward_sequence_nr() -> int:
    """The number of the newest autograd node. Autograd makes an operator's node before running it."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def backward_sequence_nr() -> int | None:
    """The number of the autograd node that is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def copy_metadata(real: Tensor, fake: Tensor) -> None:
    """Gives `fake` what code can tell of `real` beyond its shape: class, tags and gradient hooks."""
    fake._is_param = isinstance(real, torch.nn.Parameter)
    for name, value in vars(real).items():
        if not name.startswith("_") and not hasattr(fake, name):
            setattr(fake, name, value)
    if real.requires_grad:
        fake.requires_grad_()
        for hook in (real._backward_hooks or {}).values():
            fake.register_hook(hook)


def attention_operators() -> tuple[Operator, Operator, Operator]:
    """CUDA's flash and memory-efficient attention, and attention as plain matrix products."""
    aten = torch.ops.aten
    return (
        aten._scaled_dot_product_flash_attention.default,
        aten._scaled_dot_product_efficient_attention.default,
        aten._scaled_dot_product_attention_math.default,
    )


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Where a module keeps its own parameters, its buffers and its other attributes."""
    return module._parameters, module._buffers, vars(module)


def with_other_tensors(
    module: torch.nn.Module, tensors: Mapping[str, Tensor], prefix: str = ""
) -> torch.nn.Module:
    """A shallow copy in which `tensors` take the place of all that it and its children have, by their paths.

    It has no parametrisations, and none of our own hooks.
    """
    copy: torch.nn.Module = object.__new__(torch.nn.utils.parametrize.type_before_parametrizations(module))
    paths = ((path.removeprefix(prefix), each) for path, each in tensors.items() if path.startswith(prefix))
    own = {name: each for name, each in paths if "." not in name}
    vars(copy).update(
        {name: each for name, each in vars(module).items() if name not in own and name != "forward"}
    )
    copy._parameters, copy._buffers = dict.fromkeys([*module._parameters, *module._buffers]) | own, {}  # type: ignore[assignment]
    copy._modules = {
        name: None if child is None else with_other_tensors(child, tensors, f"{prefix}{name}.")
        for name, child in module._modules.items()
        if name != "parametrizations"
    }
    for table in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = getattr(module, table).items()
        vars(copy)[table] = {
            key: each for key, each in hooks if not type(each).__module__.startswith("shardwise.")
        }
    return copy


# --- Decompositions, and tracing a small function on a captured graph's fake values ---

Decompositions = Mapping[Operator, Callable[..., Any]]


def torch_decompositions() -> Decompositions:
    return {op: function for op, function in decomposition_table.items() if isinstance(op, Operator)}


def trace_function(function: Callable[..., Any], values: Sequence[Any], table: Decompositions) -> fx.Graph:
    """The operators that `function(*values)` runs, with those in `table` decomposed.

    Raises if it would have to assume something new about a symbolic size, because the capture's guards
    are already fixed.
    """
    with TRACE_LOCK, ExitStack() as stack:
        if mode := detect_fake_mode(values):
            stack.enter_context(mode)
            if mode.shape_env:
                stack.enter_context(mode.shape_env.error_on_new_guards())
        else:
            stack.enter_context(fake_tensor.FakeTensorMode())
        stack.enter_context(_use_lazy_graph_module(True))
        stack.enter_context(enable_python_dispatcher())
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            graph: fx.Graph = make_fx(function, dict(table))(*values).graph
    return graph


def size_hint(size: int | torch.SymInt) -> int:
    """What a symbolic size was at capture. Reading it adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint)

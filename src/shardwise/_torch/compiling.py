"""How `torch.compile` attaches to a module, and how to keep it out of a function."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch._C._dynamo import eval_frame

F = TypeVar("F", bound=Callable[..., Any])

_ENTRY = "compile_wrapper"


def compiled_entry(module: nn.Module) -> str | None:
    """The attribute that leads into compiled code, after `module.compile()` or `torch.compile`."""
    own = vars(module)
    if own.get("_compiled_call_impl") is not None:
        return "_compiled_call_impl"
    if "forward" not in own or "torch._dynamo" not in sys.modules:
        return None
    is_wrapper = isinstance(module, torch._dynamo.OptimizedModule)
    return "forward" if is_wrapper or hasattr(own["forward"], "_torchdynamo_orig_callable") else None


def compile_in_place(module: nn.Module) -> None:
    """As `module.compile()`, which leaves torch's own layers out. A block that reads its own number is traced
    once for each number."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return module._call_impl(*args, **kwargs)

    call.__code__ = _code_for(type(module).__name__, call.__code__)
    # A block that is recomputed must find the graph that ran it, and not a later one for more sizes.
    eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    limit = torch._dynamo.config.accumulated_recompile_limit
    module._compiled_call_impl = torch.compile(call, recompile_limit=limit)  # type: ignore[call-overload]


@functools.cache
def _code_for(kind: str, code: CodeType) -> CodeType:
    """The compiler keeps graphs by code, and takes sizes that differ between calls of it for dynamic."""
    return code.replace(co_name=f"call_{kind}")


@contextlib.contextmanager
def guarding_hooks() -> Iterator[None]:
    """A context in which a graph is compiled only for the hooks that its modules have. By default like blocks
    share a graph whatever their hooks, which are then skipped."""
    config: Any = torch._dynamo.config  # Its `patch` leaves a context variable behind at each call.
    before, config.skip_nnmodule_hook_guards = config.skip_nnmodule_hook_guards, False
    try:
        yield
    finally:
        config.skip_nnmodule_hook_guards = before


@contextlib.contextmanager
def symbolic_attributes(name: str) -> Iterator[None]:
    """A context in which integer attributes of this name are inputs of a graph, and not constants."""
    config = torch.compiler.config
    before = config.dynamic_sources
    config.dynamic_sources = rf"{before},.*\.{name}$"
    try:
        yield
    finally:
        config.dynamic_sources = before


def uncompile(module: nn.Module) -> None:
    vars(module).pop("_compiled_call_impl", None)


def around_compilations(begin: Callable[[Any], None], end: Callable[[Any], None]) -> None:
    """Those of backward passes count too."""
    handler = torch._dynamo.callback_handler
    if begin not in handler.start_callbacks:
        handler.register_start_callback(begin)
        handler.register_end_callback(end)


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc  # These take seconds to import.

    try:
        return bool(cpp_builder.get_cpp_compiler())
    except exc.InvalidCxxCompiler:
        return False


def has_triton() -> bool:
    from torch.utils import _triton

    return _triton.has_triton()


def uncompiled_module(module: nn.Module) -> nn.Module:
    """The one that `torch.compile` was given."""
    return module if (inner := module._modules.get("_orig_mod")) is None else inner


def _context_of(entry: Any) -> Any:
    closure = dict(zip(entry.__code__.co_freevars, entry.__closure__ or (), strict=True))
    return closure["self"].cell_contents


def without_compiler(entry: Any) -> Callable[..., Any]:
    """The function that `torch.compile` has made `entry` from."""
    return cast(Callable[..., Any], getattr(entry, "_torchdynamo_orig_callable", entry))


def compiler_of(entry: Any) -> Any:
    """A decorator that compiles a function with the options that `entry` was compiled with."""
    return _context_of(entry) if entry.__code__.co_name == _ENTRY else None


def compiler_around() -> Any:
    """The same for the compiled function that is running, if any."""
    frame: Any = sys._getframe(1) if "torch._dynamo" in sys.modules else None
    while frame and frame.f_code.co_name != _ENTRY:
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def is_tracing_operators() -> bool:
    """Whether operators are being written to a graph, as when the compiler derives a backward pass."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def in_recorded_graph() -> bool:
    """Whether a compiled graph is running as one node of autograd's, and not for a CUDA graph."""
    frame: Any = sys._getframe(1)
    while frame and (module := frame.f_globals.get("__name__")) != "torch._inductor.cudagraph_trees":
        if (module, frame.f_code.co_name) == ("torch._functorch._aot_autograd.runtime_wrappers", "forward"):
            return True
        frame = frame.f_back
    return False


def count_graphs() -> int:
    """How many this process has compiled."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters["stats"]["unique_graphs"] if utils else 0


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """A context in which compiled functions run as they were written."""
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else contextlib.nullcontext()


def is_refusal(error: BaseException) -> bool:
    """Whether the compiler could not trace a function that must be one graph."""
    return type(error).__module__ == "torch._dynamo.exc"


def never_entered(function: F) -> F:
    """The compiler starts no graph in `function` or below it. It still traces a call from within a graph."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def uncompiled(function: F) -> F:
    """As `torch.compiler.disable`, which would import the compiler at once, and that takes seconds."""
    return cast(F, torch._disable_dynamo(function))


@uncompiled
def outside_the_graph(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def plain_name(name: str) -> str:
    """A parameter's name without the traces of `torch.compile` and of activation checkpointing."""
    return re.sub(r"\b(_orig_mod|_checkpoint_wrapped_module)\.", "", name)

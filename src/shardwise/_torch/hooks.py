"""The hooks that a script has put on tensors and modules."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

Hooks = list[Callable[..., Any]]

_ON_MODULES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def module_hooks(module: nn.Module) -> dict[str, Hooks]:
    """Those that run with the module, by kind."""
    own = vars(module)
    return {kind.strip("_"): list(own[kind].values()) for kind in _ON_MODULES if own[kind]}


def gradient_hooks(tensor: Tensor) -> Hooks:
    return list((tensor._backward_hooks or {}).values())


def accumulation_hooks(tensor: Tensor) -> Hooks:
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def hook_tables(tensor: Tensor) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks that run before its gradient is accumulated, and after, by their handles' ids."""
    return tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}


@contextlib.contextmanager
def without_hooks(modules: Iterable[nn.Module], kind: type) -> Iterator[None]:
    """Hides the forward hooks that are instances of `kind`."""
    tables = [(vars(module), name) for module in modules for name in _ON_MODULES[:2]]
    hidden = [(own, name, own[name]) for own, name in tables if own[name]]
    for own, name, hooks in hidden:
        own[name] = OrderedDict((key, hook) for key, hook in hooks.items() if not isinstance(hook, kind))
    try:
        yield
    finally:
        for own, name, hooks in hidden:
            own[name] = hooks

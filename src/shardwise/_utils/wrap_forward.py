"""Runs a module's `forward` through a function of ours, without changing its class."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

Forward = Callable[..., Any]


class Override:
    """Calls `around(module, forward, *args, **kwargs)`. A copy of the model gets the plain `forward`."""

    def __init__(self, module: nn.Module, around: Forward, attribute: str = "forward") -> None:
        self._module, self._around, self._attribute = module, around, attribute
        self._inner, self._was_own = getattr(module, attribute), attribute in vars(module)
        functools.update_wrapper(self, self._inner, updated=())
        vars(module)[attribute] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._module, self._inner, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._inner)

    def remove(self) -> None:
        own = vars(self._module)
        if own.get(self._attribute) is not self:  # The script has wrapped it in turn.
            self._around = _directly
        elif self._was_own:
            own[self._attribute] = self._inner
        else:
            del own[self._attribute]

    def __reduce__(self) -> tuple[Any, ...]:
        if self._was_own:
            return _as_it_is, (self._inner,)
        return _class_method, (self._module, self._attribute)


@contextlib.contextmanager
def hidden(overrides: Iterable[Override]) -> Iterator[None]:
    """Meanwhile the modules have their classes' `forward`, unless something else has wrapped it too."""
    found = ((vars(each._module), each._attribute, each) for each in overrides if not each._was_own)
    outermost = [(own, attribute, each) for own, attribute, each in found if own.get(attribute) is each]
    for own, attribute, _ in outermost:
        del own[attribute]
    try:
        yield
    finally:
        for own, attribute, each in outermost:
            own.setdefault(attribute, each)


def _directly(module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _as_it_is(forward: Forward) -> Forward:
    return forward


def _class_method(module: nn.Module, attribute: str) -> Forward:
    return types.MethodType(getattr(type(module), attribute), module)

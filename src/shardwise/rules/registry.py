"""Which operator has which rule."""

import difflib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from shardwise._torch.operators import Operator, all_names, mutates, overloads
from shardwise.errors import UsageError
from shardwise.rules.call import Call, name_of
from shardwise.rules.rule import Rule, parse, read

# From a call to its rule, or to that rule's notation. None: there is no rule for this call.
Family: TypeAlias = Callable[[Call], Rule | str | None]
F = TypeVar("F", bound=Family)


@dataclass(frozen=True)
class RegisteredRule:
    rule: str | Family
    samples: tuple[tuple[Any, ...], ...] = ()


_TABLE: dict[Operator, RegisteredRule] = {}


def register(op: object, rule: str | Family, *, samples: Iterable[Sequence[Any]] = ()) -> None:
    """Gives an operator its sharding rule, in place of any that it had.

    `op` is a `torch.library.custom_op`, an entry of `torch.ops`, or the name of one. `rule` is a line
    such as `"m k, k n -> m n"`, or a function from a `Call` to such a line. `samples` are tuples of
    arguments for `shardwise rules check`; keyword-only arguments follow the others in the schema's order.
    """
    targets = find(op)
    if len(targets) > 1:
        choices = ", ".join(map(str, targets))
        raise UsageError(f"{op} has several overloads, and a rule is for one. Register one of {choices}.")
    if isinstance(rule, str):
        read(rule)
    elif not callable(rule):
        raise UsageError(
            f'The rule for {op} must be a line such as "m k, k n -> m n" or a function, not {rule!r}.'
        )
    samples = list(samples)
    if not all(isinstance(sample, tuple | list) for sample in samples):
        raise UsageError(f"Each sample for {op} must be a tuple of arguments, as in samples=[(x,), (y,)].")
    _TABLE[targets[0]] = RegisteredRule(rule, tuple(map(tuple, samples)))


def registered() -> Mapping[Operator, RegisteredRule]:
    return dict(_TABLE)


def has_rule(op: Operator) -> bool:
    return op in _TABLE


def rule_for(call: Call) -> Rule | None:
    """The rule for a call, or None if its operator has none that covers it."""
    entry = _TABLE.get(call.op)
    if entry is None:
        return None
    rule = entry.rule if isinstance(entry.rule, str) else entry.rule(call)
    if not isinstance(rule, str | Rule | None):
        raise UsageError(
            f"The rule function for {call} returned {rule!r}. Return a line of notation or a Rule."
        )
    return parse(call, rule) if isinstance(rule, str) else rule


def replicated(call: Call) -> Rule:
    """The rule that holds for any call: every rank does all of it."""
    return parse(call, f"{', '.join('*' * len(call.operands))} -> {', '.join('*' * len(call.results))}")


def find(op: object) -> list[Operator]:
    """The functional overloads meant by an operator or its name: `sum`, `sum.dim_IntList`, `mylib::gate`."""
    functional = [each for each in _overloads(op) if not mutates(each)]
    if not functional:
        raise UsageError(
            f"{op} changes its arguments, and graphs hold no such call. Name a functional variant."
        )
    return functional


def _overloads(op: object) -> list[Operator]:
    if not isinstance(op, str):
        if found := overloads(op):
            return found
        raise UsageError(
            f"{op!r} is no operator. Give a `torch.library.custom_op` or an entry of `torch.ops`."
        )
    path = op.removeprefix("torch.").removeprefix("ops.").replace("::", ".").split(".")
    for names in (["aten", *path], path):
        if all(name.isidentifier() for name in names):
            target = functools.reduce(lambda parent, name: getattr(parent, name, None), names, torch.ops)  # type: ignore[arg-type, return-value]
            if found := overloads(target):
                return found
    known = [*map(name_of, _TABLE), *(name.removeprefix("aten.") for name in all_names())]
    close = difflib.get_close_matches(".".join(path).removeprefix("aten."), dict.fromkeys(known), n=3)
    hint = f"Did you mean {' or '.join(close)}?" if close else "A custom operator must be imported first."
    raise UsageError(f'There is no operator "{op}". {hint}')


def define(names: str, rule: str | Family) -> None:
    """Gives one rule to the ATen overloads in `names`, such as `"mm add.Tensor"`."""
    for name in names.split():
        packet, _, overload = name.partition(".")
        _TABLE[getattr(getattr(torch.ops.aten, packet), overload or "default")] = RegisteredRule(rule)


def family(names: str) -> Callable[[F], F]:
    """`define`, as a decorator."""

    def decorate(function: F) -> F:
        define(names, function)
        return function

    return decorate

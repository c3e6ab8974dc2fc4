"""A rule says how one call of an operator may be split. It is data, after Shardy's sharding rules.

Rules are read from a notation, and printed in it: `m k, k n -> m n; linear self; linear mat2`.
See docs/rules.md.
"""

import functools
import itertools
import re
import string
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from shardwise._torch.operators import parameters
from shardwise._torch.tree import leaves
from shardwise.errors import UsageError
from shardwise.layout import Move
from shardwise.layout.placement import PartialOp
from shardwise.rules.call import Call, Size, Spec, evaluate, product, quotient

# --- Rules ---

Reduction: TypeAlias = Literal["sum", "mean", "max", "min"]

# For each kind of partial propagation, what a partial operand becomes in the results.
PARTIAL_PROPAGATIONS: Mapping[str, Mapping[PartialOp, PartialOp]] = {
    "linear": {"sum": "sum", "avg": "avg"},
    "affine": {"avg": "avg"},
    "increasing": {"max": "max", "min": "min"},
    "decreasing": {"max": "min", "min": "max"},
    "max": {"max": "max"},
    "min": {"min": "min"},
    "moves": {"sum": "sum", "avg": "avg", "max": "max", "min": "min"},
}


@dataclass(frozen=True)
class Factor:
    """A loop of the operator, like an index of an einsum. One named `_` is never split."""

    name: str
    size: Size

    def __str__(self) -> str:
        return str(self.size) if self.name == "_" and isinstance(self.size, int) else self.name


Dim: TypeAlias = tuple[Factor, ...]  # major to minor; none if it is broadcast or never split
Dims: TypeAlias = tuple[Dim, ...]

# Called as `kernel(share, *args, **kwargs)` in place of the operator, on one rank's pieces.
Kernel: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class PartialPropagation:
    """Partial values in `operands` together propagate to `results`. Everything else is replicated."""

    kind: str
    operands: tuple[int, ...]
    results: tuple[int, ...]


@dataclass(frozen=True)
class Rule:
    """Made by `parse`, and printed in the notation that it reads."""

    call: Call
    operands: tuple[Dims, ...]
    results: tuple[Dims | None, ...]  # None for bookkeeping that no split affects, such as a seed
    reduction: Reduction = "sum"  # of a factor that a result lacks
    propagations: tuple[PartialPropagation, ...] = ()
    once: tuple[int, ...] = ()  # operands that are added to the result, so that one rank must add them
    ignored: tuple[int, ...] = ()  # operands whose values are never read
    resized: tuple[tuple[str, Dim | None], ...] = ()  # arguments that hold a size; None: the result's shape
    dense: bool = False  # whether the operator needs contiguous operands, which a piece may not be
    kernel: Kernel | None = None
    exchange: "Exchange | None" = None

    @cached_property
    def factors(self) -> Mapping[str, Factor]:
        """The factors that may be split, by name."""
        tensors = (*self.operands, *self.results)
        return {f.name: f for dims in tensors for dim in dims or () for f in dim if f.name != "_"}

    def at(self, symbols: Mapping[str, int]) -> "Rule":
        """This rule with numbers for its symbolic sizes. Its factors keep their names."""

        def concrete(dim: Dim) -> Dim:
            return tuple(Factor(f.name, evaluate(f.size, symbols)) for f in dim)

        return replace(
            self,
            call=self.call.at(symbols),
            operands=tuple(tuple(map(concrete, dims)) for dims in self.operands),
            results=tuple(dims and tuple(map(concrete, dims)) for dims in self.results),
            resized=tuple((name, dim and concrete(dim)) for name, dim in self.resized),
            exchange=self.exchange and replace(self.exchange, rule=self.exchange.rule.at(symbols)),
        )

    def __str__(self) -> str:
        operands, results = (", ".join(map(_format_term, side)) for side in (self.operands, self.results))
        return "; ".join([f"{operands} -> {results}".strip(), *self.clauses()])

    def clauses(self) -> list[str]:
        def names(operands: tuple[int, ...]) -> str:
            return " ".join(dict.fromkeys(self.call.operand_names[i] for i in operands))

        clauses = [] if self.reduction == "sum" else [f"reduce {self.reduction}"]
        for propagation in self.propagations:
            reached = " ".join(str(self.call.result_positions[i]) for i in propagation.results)
            some = len(propagation.results) < len(self.results)
            clauses.append(
                f"{propagation.kind} {names(propagation.operands)}" + (f" -> {reached}" if some else "")
            )
        clauses += [f"once {names(self.once)}"] if self.once else []
        clauses += [f"ignores {names(self.ignored)}"] if self.ignored else []
        clauses += ["dense"] if self.dense else []
        return clauses + [
            f"{name}={'shape' if dim is None else _format_dim(dim)}" for name, dim in self.resized
        ]


class Traffic(NamedTuple):
    """What one rank sends in an exchange."""

    all_to_all: float
    """Bytes, as though it sent its own part to itself too."""
    calls: int
    """Of all-to-all."""
    ring: float = 0.0
    """Bytes in each step of a ring, which travel while the rank computes."""


class ExchangeKind(NamedTuple):
    name: str
    """What the field calls it."""
    carries: str
    move: Move
    axis: Literal["ep", "cp", "tp"]
    """The named mesh axis that it belongs to."""


@dataclass(frozen=True)
class Exchange:
    """A way to split two factors along one mesh axis, whose ranks then communicate inside the kernel.

    Each item of `factor` needs items of `partner` that other ranks hold: a token its experts, or a query all
    the keys. The two may be one factor, as a class needs all the others for a softmax.
    Every other strategy of a rule is local.
    """

    rule: Rule
    """For the same call, with both factors and that kernel. Its other factors are the plain rule's."""
    factor: str
    partner: str
    traffic: Callable[[Call, Sequence[float]], Traffic]
    """From the bytes that a rank holds of each of the call's tensors."""
    kind: ExchangeKind


def _format_term(dims: Dims | None) -> str:
    return "*" if dims is None else " ".join(map(_format_dim, dims)) or "()"


def _format_dim(dim: Dim) -> str:
    if len(dim) > 1:
        return f"({' '.join(map(str, dim))})"
    return dim[0].name if dim else "_"


# --- Reading the notation ---

Term: TypeAlias = list[list[str]]  # the words of each dimension of one tensor

_WORD = r"(?:[A-Za-z_]\w*|\d+)"
_DIM = re.compile(rf"\.\.\.|\*|{_WORD}\b|\(\s*(?:{_WORD}\b\s*)+\)")
_CLAUSES = (*PARTIAL_PROPAGATIONS, "reduce", "once", "ignores", "dense")
_ELLIPSIS, _ANY = ["..."], ["*"]


class _Mismatch(Exception):
    """Why the text is no rule. `parse` adds which rule and which call."""


def parse(call: Call, text: str, kernel: Kernel | None = None, **sizes: Size) -> Rule:
    """The rule that `text` states for `call`. `sizes` gives factors that the shapes do not settle."""
    try:
        return _parse(call, text, kernel, sizes)
    except _Mismatch as mismatch:
        raise UsageError(f'The rule "{text}" does not fit {call}: {mismatch}.') from None


@functools.lru_cache(maxsize=4096)
def read(text: str) -> tuple[list[Term], list[Term], list[str]]:
    """The operands, results and clauses of a rule, checked as far as they can be without a call."""
    head, *clauses = (part.strip() for part in text.split(";"))
    try:
        if head.count("->") != 1:
            raise _Mismatch('it needs one "->" between operands and results, as in "m k, k n -> m n"')
        operands, results = ([_term(t) for t in s.split(",")] if s.strip() else [] for s in head.split("->"))
        for clause in filter(None, clauses):
            if "=" not in clause and clause.split()[0] not in _CLAUSES:
                known = ", ".join(_CLAUSES)
                raise _Mismatch(f'"{clause}" is no clause. Start it with one of {known}, or write NAME=SIZE')
    except _Mismatch as mismatch:
        raise UsageError(f'The rule "{text}" cannot be read: {mismatch}.') from None
    return operands, results, list(filter(None, clauses))


def letters(skip: Sequence[str] = ()) -> Iterator[str]:
    """Endless factor names."""
    names = itertools.chain(string.ascii_lowercase, (f"f{i}" for i in itertools.count()))
    return (name for name in names if name not in skip)


def _term(text: str) -> Term:
    if text.strip() == "()":
        return []
    if junk := _DIM.sub("", text).strip():
        raise _Mismatch(f'"{junk}" is no dimension. Write a name, _, ... or a group such as (h d)')
    term = [dim.strip("()").split() for dim in _DIM.findall(text)]
    names = [word for dim in term for word in dim if _splits(word)]
    if len(set(names)) < len(names):
        raise _Mismatch(f'"{text.strip()}" names a factor twice. Write _ for dimensions that stay whole')
    if _ANY in term and len(term) > 1:
        raise _Mismatch("* stands for a whole tensor, so write it alone")
    return term


def _splits(word: str) -> bool:
    return word[0] != "_" and not word.isdigit()


def _parse(call: Call, text: str, kernel: Kernel | None, sizes: dict[str, Size]) -> Rule:
    operands, results, clauses = read(text)
    slots = [leaf for p in parameters(call.op) if "Tensor" in p.type for leaf in leaves(call[p.name])]
    operands = _present(operands, slots, "operands")
    results = _present(results, leaves(call.output), "results")
    terms = _spelled_out(operands + results, call.tensors)
    bound = dict(_binding(call, clause) for clause in clauses if "=" in clause)

    # For each tensor, the words and the length of each dimension.
    tensors = [list(zip(t, spec.shape, strict=True)) for t, spec in zip(terms, call.tensors, strict=True)]
    arguments = [(words, call[name]) for name, words in bound.items() if words]
    sizes = _solve([*itertools.chain(*tensors), *arguments], sizes)
    dims = [tuple(_factors(words, length, sizes) for words, length in tensor) for tensor in tensors]
    resized = [(name, words and _factors(words, call[name], sizes)) for name, words in bound.items()]
    count = len(operands)
    return Rule(
        call,
        operands=tuple(dims[:count]),
        results=tuple(None if term == [_ANY] else d for term, d in zip(results, dims[count:], strict=True)),
        resized=tuple((name, dim or None) for name, dim in resized if dim != ()),
        kernel=kernel,
        **_clauses(call, [clause for clause in clauses if "=" not in clause]),
    )


def _present(terms: list[Term], slots: Sequence[Any], what: str) -> list[Term]:
    """Drops the terms of optional tensors that this call lacks."""
    present = [isinstance(slot, Spec) for slot in slots]
    if len(terms) == sum(present):
        return terms
    if len(terms) == len(slots):
        return list(itertools.compress(terms, present))
    raise _Mismatch(f"it lists {len(terms)} {what}, but there are {sum(present)}. Write () for a 0-d tensor")


def _spelled_out(terms: list[Term], specs: Sequence[Spec]) -> list[Term]:
    """Replaces `*` and `...`. The latter line up from the right, as in broadcasting."""
    extra = [spec.ndim - len(term) + 1 for term, spec in zip(terms, specs, strict=True)]
    longest = max((n for n, term in zip(extra, terms, strict=True) if _ELLIPSIS in term), default=0)
    fresh = letters([word for term in terms for dim in term for word in dim])
    rest = [[next(fresh)] for _ in range(longest)]
    spelled = []
    for term, spec, count in zip(terms, specs, extra, strict=True):
        if term == [_ANY]:
            term = [["_"]] * spec.ndim
        elif _ELLIPSIS in term and count >= 0:
            at = term.index(_ELLIPSIS)
            term = term[:at] + rest[longest - count :] + term[at + 1 :]
        if len(term) != spec.ndim or _ELLIPSIS in term:
            raise _Mismatch(
                f"it gives {len(term)} dimensions to {spec}. Name each, or write ... for any number"
            )
        spelled.append(term)
    return spelled


def _binding(call: Call, clause: str) -> tuple[str, list[str] | None]:
    name, _, size = (part.strip() for part in clause.partition("="))
    _check_names(call, [name])
    if size == "shape" and isinstance(call[name], tuple):
        return name, None
    term = _term(size)
    if size == "shape" or len(term) != 1 or isinstance(call[name], tuple | Spec | None):
        raise _Mismatch(f'"{clause}" must set a number to one dimension, or a list to "shape"')
    return name, term[0]


def _solve(lengths: list[tuple[list[str], Size]], given: dict[str, Size]) -> dict[str, Size]:
    """The size of each named factor, from the lengths of the dimensions that hold it."""
    sizes = dict(given)
    for words, length in lengths:
        # A length of 1 may be a broadcast, so any other length overrules it.
        if len(words) == 1 and words != ["_"] and words[0] not in given and sizes.get(words[0], 1) == 1:
            sizes[words[0]] = length
    sizes |= {word: int(word) for words, _ in lengths for word in words if word.isdigit()}
    pending = [(words, length) for words, length in lengths if len(words) > 1]
    while pending := [(words, n) for words, n in pending if any(w not in sizes and w != "_" for w in words)]:
        solvable = [(words, n) for words, n in pending if sum(word not in sizes for word in words) == 1]
        if not solvable:
            raise _Mismatch(f"the shapes do not settle ({' '.join(pending[0][0])}). Give a size as a number")
        words, length = max(solvable, key=lambda pair: pair[1] != 1)
        sizes[next(word for word in words if word not in sizes)] = _remainder(words, length, sizes)
    return sizes


def _remainder(words: list[str], length: Size, sizes: dict[str, Size]) -> Size:
    known = product(sizes[word] for word in words if word in sizes)
    rest = 0 if length == 0 else quotient(length, known)
    if rest is None:
        raise _Mismatch(f"({' '.join(words)}) needs a multiple of {known}, not {length}")
    return rest


def _factors(words: list[str], length: Size, sizes: dict[str, Size]) -> Dim:
    if words == ["_"] or length == 1:
        return ()
    if words.count("_") > 1:
        raise _Mismatch(f"({' '.join(words)}) has two unknown sizes. Give one as a number")
    each = [sizes[word] if word in sizes else _remainder(words, length, sizes) for word in words]
    total = product(each)
    if isinstance(total, int) and isinstance(length, int) and total != length:
        raise _Mismatch(f"{' '.join(words)} is {total} in one place and {length} in another. Use two names")
    dim = tuple(Factor(w if _splits(w) else "_", n) for w, n in zip(words, each, strict=True) if n != 1)
    return dim if length != 0 and any(factor.name != "_" for factor in dim) else ()


def _clauses(call: Call, clauses: list[str]) -> dict[str, Any]:
    fields: dict[str, Any] = {"propagations": (), "once": (), "ignored": ()}
    for clause in clauses:
        head, arrow, tail = clause.partition("->")
        kind, *names = head.split()
        if kind == "dense":
            fields["dense"] = True
            continue
        if kind == "reduce":
            if len(names) != 1 or names[0] not in get_args(Reduction):
                raise _Mismatch(f'"{clause}" must name one of {", ".join(get_args(Reduction))}')
            fields["reduction"] = names[0]
            continue
        _check_names(call, names or ["?"], tensors=True)
        operands = tuple(i for i, name in enumerate(call.operand_names) if name in names)
        if kind in PARTIAL_PROPAGATIONS:
            returned = [str(i) for i, _ in enumerate(leaves(call.output))]
            reached = tail.split() if arrow else returned
            if not set(reached) <= set(returned):
                raise _Mismatch(f'after "->", "{clause}" must list results by number, from 0')
            results = tuple(i for i, position in enumerate(call.result_positions) if str(position) in reached)
            fields["propagations"] += (PartialPropagation(kind, operands, results),) if operands else ()
        else:
            fields["once" if kind == "once" else "ignored"] += operands
    return fields


def _check_names(call: Call, names: list[str], tensors: bool = False) -> None:
    known = [p.name for p in parameters(call.op) if "Tensor" in p.type or not tensors]
    if unknown := [name for name in names if name not in known]:
        kind = "tensor argument" if tensors else "argument"
        raise _Mismatch(f'"{unknown[0]}" is no {kind} of it. Choose from {", ".join(known)}')


# --- Writing the notation from a call's arguments ---


def names(count: int, whole: Collection[int] = ()) -> list[str]:
    """A factor for each of `count` dimensions, but `_` for those in `whole`."""
    return ["_" if i in whole else name for i, name in enumerate(itertools.islice(letters(), count))]


def axes(dims: int | Sequence[int] | None, ndim: int) -> list[int]:
    """A `dim` argument counted from 0. As in torch's reductions, None or an empty list means all."""
    listed = [dims] if isinstance(dims, int) else dims or range(ndim)
    return [dim % ndim for dim in listed] if ndim else []


def without(term: Sequence[str], dims: Collection[int]) -> list[str]:
    return [name for i, name in enumerate(term) if i not in dims]


def replaced(term: Sequence[str], dim: int, name: str) -> list[str]:
    return [name if i == dim else other for i, other in enumerate(term)]


def line(operands: Iterable[Sequence[str]], results: Iterable[Sequence[str]], *clauses: str | None) -> str:
    """A rule's notation, from the dimensions of each tensor."""
    sides = (", ".join(" ".join(term) or "()" for term in side) for side in (operands, results))
    return "; ".join([" -> ".join(sides), *filter(None, clauses)])


def along(call: Call, dims: int | Sequence[int] | None, *clauses: str | None) -> str:
    """For an operator that works along `dims`, and alike at every position of the other dimensions.

    A tensor of lower rank than the others lacks `dims`, as the result of `select` does.
    """
    ndim = max(spec.ndim for spec in call.tensors)
    whole = axes(dims, ndim)
    term = names(ndim, whole)
    operands, results = (
        [term if spec.ndim == ndim else without(term, whole)[: spec.ndim] for spec in side]
        for side in (call.operands, call.results)
    )
    return line(operands, results, *clauses)


def elementwise(call: Call, *clauses: str | None) -> str:
    return line([["..."]] * len(call.operands), [["..."]] * len(call.results), *clauses)

"""Reads the rule notation, such as `m k, k n -> m n; linear self; linear mat2`. See docs/rules.md."""

import functools
import itertools
import re
import string
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias, get_args

from shardwise._torch.operators import parameters
from shardwise.errors import UsageError
from shardwise.rules.call import Call, Spec, leaves
from shardwise.rules.rule import (
    PARTIAL_PROPAGATIONS,
    Dim,
    Dims,
    Factor,
    Kernel,
    PartialPropagation,
    Reduction,
    Rule,
)
from shardwise.rules.sizes import Size, product, quotient

Term: TypeAlias = list[list[str]]  # the words of each dimension of one tensor

_WORD = r"(?:[A-Za-z_]\w*|\d+)"
_DIM = re.compile(rf"\.\.\.|\*|{_WORD}\b|\(\s*(?:{_WORD}\b\s*)+\)")
_CLAUSES = (*PARTIAL_PROPAGATIONS, "reduce", "once", "ignores", "dense")
_ELLIPSIS, _ANY = ["..."], ["*"]


class _Misfit(Exception):
    """Why the text is no rule. `parse` adds which rule and which call."""


def parse(call: Call, text: str, kernel: Kernel | None = None, **sizes: Size) -> Rule:
    """The rule that `text` states for `call`. `sizes` gives factors that the shapes do not settle."""
    try:
        return _parse(call, text, kernel, sizes)
    except _Misfit as misfit:
        raise UsageError(f'The rule "{text}" does not fit {call}: {misfit}.') from None


@functools.lru_cache(maxsize=4096)
def read(text: str) -> tuple[list[Term], list[Term], list[str]]:
    """The operands, results and clauses of a rule, checked as far as they can be without a call."""
    head, *clauses = (part.strip() for part in text.split(";"))
    try:
        if head.count("->") != 1:
            raise _Misfit('it needs one "->" between operands and results, as in "m k, k n -> m n"')
        operands, results = ([_term(t) for t in s.split(",")] if s.strip() else [] for s in head.split("->"))
        for clause in filter(None, clauses):
            if "=" not in clause and clause.split()[0] not in _CLAUSES:
                known = ", ".join(_CLAUSES)
                raise _Misfit(f'"{clause}" is no clause. Start it with one of {known}, or write NAME=SIZE')
    except _Misfit as misfit:
        raise UsageError(f'The rule "{text}" cannot be read: {misfit}.') from None
    return operands, results, list(filter(None, clauses))


def letters(skip: Sequence[str] = ()) -> Iterator[str]:
    """Endless factor names."""
    names = itertools.chain(string.ascii_lowercase, (f"f{i}" for i in itertools.count()))
    return (name for name in names if name not in skip)


def _term(text: str) -> Term:
    if text.strip() == "()":
        return []
    if junk := _DIM.sub("", text).strip():
        raise _Misfit(f'"{junk}" is no dimension. Write a name, _, ... or a group such as (h d)')
    term = [dim.strip("()").split() for dim in _DIM.findall(text)]
    names = [word for dim in term for word in dim if _splits(word)]
    if len(set(names)) < len(names):
        raise _Misfit(f'"{text.strip()}" names a factor twice. Write _ for dimensions that stay whole')
    if _ANY in term and len(term) > 1:
        raise _Misfit("* stands for a whole tensor, so write it alone")
    return term


def _splits(word: str) -> bool:
    return word[0] != "_" and not word.isdigit()


def _parse(call: Call, text: str, kernel: Kernel | None, sizes: dict[str, Size]) -> Rule:
    operands, results, clauses = read(text)
    slots = [leaf for p in parameters(call.op) if "Tensor" in p.type for leaf in leaves(call[p.name])]
    operands = _present(operands, slots, "operands")
    results = _present(results, list(leaves(call.output)), "results")
    specs = (*call.operands, *call.results)
    terms = _spelled_out(operands + results, specs)
    bound = dict(_binding(call, clause) for clause in clauses if "=" in clause)

    lengths = [
        pair for term, spec in zip(terms, specs, strict=True) for pair in zip(term, spec.shape, strict=True)
    ]
    sizes = _solve(lengths + [(words, call[name]) for name, words in bound.items() if words], sizes)
    dims: list[Dims] = [
        tuple(_factors(words, length, sizes) for words, length in zip(term, spec.shape, strict=True))
        for term, spec in zip(terms, specs, strict=True)
    ]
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
    raise _Misfit(f"it lists {len(terms)} {what}, but there are {sum(present)}. Write () for a 0-d tensor")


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
            raise _Misfit(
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
        raise _Misfit(f'"{clause}" must set a number to one dimension, or a list to "shape"')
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
            raise _Misfit(f"the shapes do not settle ({' '.join(pending[0][0])}). Give a size as a number")
        words, length = max(solvable, key=lambda pair: pair[1] != 1)
        sizes[next(word for word in words if word not in sizes)] = _remainder(words, length, sizes)
    return sizes


def _remainder(words: list[str], length: Size, sizes: dict[str, Size]) -> Size:
    known = product(sizes[word] for word in words if word in sizes)
    rest = 0 if length == 0 else quotient(length, known)
    if rest is None:
        raise _Misfit(f"({' '.join(words)}) needs a multiple of {known}, not {length}")
    return rest


def _factors(words: list[str], length: Size, sizes: dict[str, Size]) -> Dim:
    if words == ["_"] or length == 1:
        return ()
    if words.count("_") > 1:
        raise _Misfit(f"({' '.join(words)}) has two unknown sizes. Give one as a number")
    each = [sizes[word] if word in sizes else _remainder(words, length, sizes) for word in words]
    total = product(each)
    if isinstance(total, int) and isinstance(length, int) and total != length:
        raise _Misfit(f"{' '.join(words)} is {total} in one place and {length} in another. Use two names")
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
                raise _Misfit(f'"{clause}" must name one of {", ".join(get_args(Reduction))}')
            fields["reduction"] = names[0]
            continue
        _check_names(call, names or ["?"], tensors=True)
        operands = tuple(i for i, name in enumerate(call.operand_names) if name in names)
        if kind in PARTIAL_PROPAGATIONS:
            returned = [str(i) for i, _ in enumerate(leaves(call.output))]
            reached = tail.split() if arrow else returned
            if not set(reached) <= set(returned):
                raise _Misfit(f'after "->", "{clause}" must list results by number, from 0')
            results = tuple(i for i, position in enumerate(call.result_positions) if str(position) in reached)
            fields["propagations"] += (PartialPropagation(kind, operands, results),) if operands else ()
        else:
            fields["once" if kind == "once" else "ignored"] += operands
    return fields


def _check_names(call: Call, names: list[str], tensors: bool = False) -> None:
    known = [p.name for p in parameters(call.op) if "Tensor" in p.type or not tensors]
    if unknown := [name for name in names if name not in known]:
        kind = "tensor argument" if tensors else "argument"
        raise _Misfit(f'"{unknown[0]}" is no {kind} of it. Choose from {", ".join(known)}')

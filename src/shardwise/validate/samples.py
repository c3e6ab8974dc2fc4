"""The calls that an operator is checked on: torch's, ours and the user's."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._torch.operators import Operator, named_arguments, parameters
from shardwise.errors import UsageError
from shardwise.rules.call import Call, leaves, name_of
from shardwise.rules.local import tensors_in
from shardwise.rules.notation import read
from shardwise.rules.registry import registered
from shardwise.validate.recording import LARGEST, Arguments, from_corpus, from_opinfo, kept
from shardwise.validate.stand_ins import NEEDS_GPU, standing_in
from shardwise.validate.trial import Sample, first_line

FROM_OPINFO = 16  # samples for each operator


def samples_for(op: Operator) -> list[Sample]:
    """Distinct samples that run on one device, smallest first."""
    entry = registered().get(op)
    samples = [_given(op, arguments) for arguments in entry.samples] if entry else []
    if op.namespace == "aten":
        ours = from_corpus().get(op, [])
        with standing_in() if op in NEEDS_GPU else contextlib.nullcontext():
            samples += _runnable(op, _distinct(op, ours))
        theirs = _runnable(op, _varied(op, from_opinfo(op)))
        samples += itertools.islice(theirs, FROM_OPINFO)
        if torch.Tag.pointwise in op.tags:
            samples += _runnable(op, _broadcasts(samples))
    elif entry and isinstance(entry.rule, str):
        samples += _runnable(op, _from_notation(op, entry.rule))
    return sorted({str(s.call): s for s in samples}.values(), key=lambda sample: sample.size)


def _sample(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Sample:
    given = named_arguments(op, args, kwargs)
    operands = tuple(map(kept, tensors_in([given.get(p.name) for p in parameters(op)])))
    args, kwargs = Call.of(op, args, kwargs, None).bind(operands)
    return Sample(Call.of(op, args, kwargs, op(*args, **kwargs)), operands)


def _given(op: Operator, arguments: Sequence[Any]) -> Sample:
    try:
        if len(arguments) > len(parameters(op)):
            raise TypeError(f"it takes {len(parameters(op))} arguments, not {len(arguments)}")
        return _sample(op, arguments, {})
    except Exception as error:
        raise UsageError(
            f"A sample given for {name_of(op)} fails on one device: {first_line(error)}. "
            f"Give each sample as a tuple of arguments that the operator accepts."
        ) from error


def _runnable(op: Operator, calls: Iterator[Arguments]) -> Iterator[Sample]:
    for args, kwargs in calls:
        try:
            sample = _sample(op, args, kwargs)
        except Exception:  # the report counts only the samples that run
            continue
        if sample.size <= 4 * LARGEST:
            yield sample


def _distinct(op: Operator, calls: list[Arguments]) -> Iterator[Arguments]:
    return iter({str(Call.of(op, *arguments, None)): arguments for arguments in calls}.values())


def _varied(op: Operator, calls: list[Arguments]) -> Iterator[Arguments]:
    """`calls` in an order whose beginning holds as many ranks, types and options as it can."""
    forms: dict[str, list[Arguments]] = collections.defaultdict(list)
    for args, kwargs in _distinct(op, calls[:: 1 + len(calls) // 600]):
        values = leaves([args, list(kwargs.items())])
        forms[str([(v.ndim, v.dtype) if isinstance(v, Tensor) else v for v in values])].append((args, kwargs))
    groups = list(forms.values())
    order = torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))
    rounds = itertools.zip_longest(*(groups[i] for i in order))
    return (arguments for each in rounds for arguments in each if arguments)


def _broadcasts(samples: list[Sample]) -> Iterator[Arguments]:
    """A pointwise call again, on shapes that leave uneven and empty shards, and that broadcast."""
    full = [s for s in samples if s.operands and all(operand.numel() for operand in s.operands)]
    for sample in sorted(full, key=lambda sample: len(sample.operands))[-1:]:
        for shapes in ([(5, 4)], [(5, 2, 3), (2, 1), (3,)], [(4,), (5, 1), ()]):
            yield sample.call.bind(
                [
                    operand.flatten()[torch.arange(torch.Size(shape).numel()) % operand.numel()].view(shape)
                    for operand, shape in zip(sample.operands, itertools.cycle(shapes))
                ]
            )


def _from_notation(op: Operator, text: str) -> Iterator[Arguments]:
    """Tensors shaped as a one-line rule describes them, for an operator that needs nothing else."""
    generator = torch.Generator().manual_seed(0)
    terms = read(text)[0]
    words = dict.fromkeys(word for term in terms for dim in term for word in dim)
    for lengths in ((2, 3, 4, 5), (5, 4, 2, 7), (4, 4, 4, 4)):
        size = {w: int(w) if w.isdigit() else n for w, n in zip(words, itertools.cycle(lengths))}
        shapes = [[torch.Size(size[word] for word in dim).numel() for dim in term] for term in terms]
        yield [torch.randn(shape, generator=generator) for shape in shapes], {}

"""Makes one graph for tapes that differ only in sizes and numbers, and tells which other tapes it serves.

A size or an index that differs between the tapes is guessed to be a formula of the shapes before it. If none
fits it becomes a symbol, as does a number that differs. A guess is never trusted: a later tape is served only
if each of its calls has the sizes that the formulas give.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, fx

from shardwise._torch import tracing
from shardwise._torch.operators import Operator, expression, named_arguments, written_tensors
from shardwise._torch.tracing import Fakes, Tracer
from shardwise._utils.sizes import Symbols, value_at
from shardwise.graph.trace.functionalize import drop_unread, pure_graph
from shardwise.graph.trace.recorder import fresh_nodes
from shardwise.graph.trace.result import (
    MODEL_STATE,
    BatchGuards,
    Capture,
    Input,
    Kind,
    Provenance,
    outputs_of,
    provenance,
)
from shardwise.graph.trace.tape import CallTable, Geometry, Tape, TapeCall, map_results, new_tensors

Series = tuple[int, ...]
"""One size, on each of the tapes."""
_FAR = 1 << 31


def structure_of(tape: Tape) -> Any:
    """Equal for the tapes that one template may serve. Torch treats the sizes 0 and 1 specially."""
    inputs = [
        (dtype, device, tuple([min(size, 2) for size in shape]), _is_contiguous(shape, strides) or strides)
        for shape, strides, dtype, device in tape.inputs
    ]
    return tape.wiring, tuple(inputs), tuple([call.form for call in tape.calls])


def sizes_of(tape: Tape) -> Any:
    return tape.inputs, tuple([call.sizes for call in tape.calls])


def _is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    step = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != step:
            return False
        step *= size
    return True


@dataclass(eq=False)
class _Pattern:
    """What some places on a tape must hold. Sizes and shapes are numbers or expressions."""

    call: TapeCall
    """That of the newest tape."""
    sizes: tuple[Any, ...]
    numbers: list[Any]
    """A symbol where any number will do."""
    operands: tuple[Geometry, ...]
    output: Any


@dataclass(eq=False)
class Template:
    capture: Capture
    shapes: list[tuple[Any, ...]]
    """Of each input."""
    patterns: list[_Pattern]
    """For each call. Repeated layers share theirs."""
    batch: dict[str, tuple[Any, ...]]
    """The shapes of the batch's tensors, by their paths."""
    free: dict[str, tuple[int, int, int]]
    """Each symbol that is no input's size: the call and the size that give it, and what is added to that."""

    def symbols_for(self, tape: Tape) -> tuple[Symbols, Symbols] | None:
        """For a tape of its structure: the values of the sizes and the numbers, if it is served."""
        free = {name: tape.calls[at].sizes[place] + more for name, (at, place, more) in self.free.items()}
        if (symbols := self._bind(self.shapes, [each.shape for each in tape.inputs], free)) is None:
            return None
        numbers: dict[str, Any] = {}
        for pattern, call in dict.fromkeys(zip(self.patterns, tape.calls, strict=True)):
            if call.sizes != tuple([value_at(size, symbols) for size in pattern.sizes]):
                return None
            for expected, number in zip(pattern.numbers, call.numbers, strict=True):
                if isinstance(expected, sympy.Symbol):
                    expected = numbers.setdefault(expected.name, number)
                if repr(expected) != repr(number):
                    return None
        return symbols, numbers

    def predict(self, table: CallTable, batch: dict[str, tuple[int, ...]]) -> None:
        """Tells the table the outputs of the calls for a batch of other sizes, which saves inferring them."""
        if any(path not in batch or len(batch[path]) != len(shape) for path, shape in self.batch.items()):
            return
        try:
            if not (
                symbols := self._bind(list(self.batch.values()), [batch[path] for path in self.batch], {})
            ):
                return
            known: dict[Geometry, Geometry] = {}

            def at(like: Any) -> Any:
                if type(like) is not Geometry:
                    return like
                if (found := known.get(like)) is None:
                    shape, strides = (tuple([value_at(size, symbols) for size in each]) for each in like[:2])
                    found = known[like] = Geometry(shape, strides, like.dtype, like.device)
                return found

            for pattern in dict.fromkeys(self.patterns):
                form, sizes = pattern.call.form, tuple([value_at(size, symbols) for size in pattern.sizes])
                types, operands = tuple(map(type, pattern.call.numbers)), tuple(map(at, pattern.operands))
                inference = form.op, (form.arguments, form.keywords), types, operands, sizes
                table.outputs.setdefault(inference, map_results(at, pattern.output))
        except KeyError:  # A size does not come from the batch.
            return

    def _bind(
        self, shapes: list[tuple[Any, ...]], given: list[tuple[int, ...]], symbols: dict[str, Any]
    ) -> dict[str, Any] | None:
        for expected, shape in zip(shapes, given, strict=True):
            if expected != shape and not all(
                size == (each if type(each) is int else symbols.setdefault(each.name, size))
                for each, size in zip(expected, shape, strict=True)
            ):
                return None
        return symbols if _hold(self.capture.guards.conditions, symbols) else None


def _hold(conditions: Sequence[Any], symbols: Symbols) -> bool:
    try:
        return all(value_at(each, symbols) for each in conditions)
    except ZeroDivisionError:
        return False


# --- Tracing a tape ---


def template_of(
    tapes: Sequence[Tape], device: torch.device, may_vary: Callable[[Operator], bool]
) -> Template:
    """The tapes have one structure, and the last is served. Raises if its sizes cannot be generalised.

    Outside the model's modules the numbers of an operator that `may_vary` are symbols from the start.
    """
    is_symbolic = len(set(map(sizes_of, tapes))) > 1
    replay = _Replay(tapes, Fakes(is_symbolic), may_vary)
    casts = (torch.autocast(kind, enabled=False) for kind in ("cpu", "cuda"))
    with tracing.TRACE_LOCK, torch.inference_mode(False), torch.no_grad(), next(casts), next(casts):
        traced = tracing.trace(replay.run, replay.fakes)
        graph, inputs = pure_graph(traced, replay.inputs, replay.fakes)
    wiring, nodes = tapes[-1].wiring, iter(outputs_of(graph))
    (_, loss), *extras = [(name, next(nodes)) for name, _ in wiring.outputs]
    gradients = {name: None if value is None else next(nodes) for name, value in wiring.gradients}
    updates = {name: next(nodes) for name in replay.written}
    _place_numbers(graph, replay.patterns)
    capture = Capture(
        graph=graph,
        inputs=drop_unread(graph, inputs, gradients, updates),
        loss=loss,
        extras=MappingProxyType(dict(extras)),
        gradients=MappingProxyType(gradients),
        updates=MappingProxyType(updates),
        result=None,
        guards=BatchGuards({}, replay.fakes.assumptions()),
        training={},
        device=device,
    )
    batch = {
        s.name: shape for s, shape in zip(wiring.sources, replay.shapes, strict=True) if s.kind is Kind.BATCH
    }
    return Template(capture, replay.shapes, replay.patterns, batch, replay.free)


@dataclass(eq=False)
class _Replay:
    """The function that is traced: the calls of the last tape, on fake tensors."""

    tapes: Sequence[Tape]
    fakes: Fakes
    may_vary: Callable[[Operator], bool]
    inputs: list[Input] = field(default_factory=list)
    shapes: list[tuple[Any, ...]] = field(default_factory=list)
    patterns: list[_Pattern] = field(default_factory=list)
    written: list[str] = field(default_factory=list)
    free: dict[str, tuple[int, int, int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._sizes: dict[Series, Any] = {}
        """The symbolic size for each series that has been seen in a shape, or been fitted."""
        self._symbols: dict[Series, Any] = {}
        self._shared: dict[Any, _Pattern] = {}
        self._numbers = (sympy.Symbol(f"number_{count}") for count in itertools.count())

    def run(self, tracer: Tracer) -> list[Tensor]:
        wiring = self.tapes[-1].wiring
        given = [self._input(tracer, at) for at in range(len(wiring.sources))]
        values, makers, written = list[Tensor](), list[fx.Node | None](), set[Any]()

        def value(number: int) -> Tensor:
            return values[number] if number >= 0 else given[-1 - number]

        for at, (operands, module, phase, maker, recomputed) in enumerate(wiring.links):
            calls, tensors = tuple([tape.calls[at] for tape in self.tapes]), list(map(value, operands))
            call, all_series = calls[-1], zip(*(each.sizes for each in calls), strict=True)
            sizes = [self._size(tracer, series, at, place) for place, series in enumerate(all_series)]
            args, kwargs = call.form.bind(tensors, sizes, call.numbers)
            written.update(each.untyped_storage() for each in written_tensors(call.form.op, args, kwargs))
            results = new_tensors(call, call.form.op(*args, **kwargs))
            values += results
            fresh = fresh_nodes(tracer.graph)
            found = Provenance(module, phase, makers[maker] if maker >= 0 else None, recomputed, at)
            for node in fresh:
                node.meta["provenance"] = found
            makers.append(next((node for node in fresh if isinstance(node.target, Operator)), None))
            is_free = not module and bool(call.numbers) and self._is_real_valued(call)
            if (key := at if is_free else calls) not in self._shared:
                self._shared[key] = self._pattern(calls, sizes, tensors, results, is_free)
            self.patterns.append(self._shared[key])
        updates = {
            source.name: tensor
            for source, tensor in zip(wiring.sources, given, strict=True)
            if tensor.untyped_storage() in written and source.kind is not Kind.CONSTANT
        }
        self.written += updates
        wanted = (number for _, number in (*wiring.outputs, *wiring.gradients) if number is not None)
        return [*map(value, wanted), *updates.values()]

    def _input(self, tracer: Tracer, at: int) -> Tensor:
        source, like = self.tapes[-1].wiring.sources[at], self.tapes[-1].inputs[at]
        sizes, shape = [], []
        for series in zip(*(tape.inputs[at].shape for tape in self.tapes), strict=True):
            if len(set(series)) > 1 and series not in self._symbols:
                size = self.fakes.size(f"size_{len(self._symbols)}", series[-1])
                self._sizes[series], self._symbols[series] = size
            sizes.append(self._sizes.get(series, series[-1]))
            shape.append(self._symbols.get(series, series[-1]))
        self.shapes.append(tuple(shape))
        if _is_contiguous(like.shape, like.strides):
            fake = self.fakes.tensor(sizes, like.dtype, like.device)
        else:
            fake = self.fakes.strided(sizes, like.strides, like.dtype, like.device)
        node = tracer.add_input(source.name, fake)
        node.meta["provenance"] = Provenance(
            source.name.rpartition(".")[0] if source.kind in MODEL_STATE else ""
        )
        self.inputs.append(Input(source.kind, (source.name,), node, source.requires_grad))
        return fake

    def _size(self, tracer: Tracer, series: Series, at: int, place: int) -> Any:
        if len(set(series)) == 1:
            return series[-1]
        if series not in self._sizes:
            fitted = _fitted(series, self._sizes)
            self._sizes[series] = self._free_size(tracer, series, at, place) if fitted is None else fitted
        return self._sizes[series]

    def _free_size(self, tracer: Tracer, series: Series, at: int, place: int) -> Any:
        """The tracer knows only inputs' sizes, which are at least 2. So this is one, less a constant."""
        name, more = f"index_{len(self.free)}", _FAR if min(series) < 0 else 2
        size, symbol = self.fakes.size(name, series[-1] + more)
        node = tracer.add_input(name, fake := self.fakes.tensor([size], torch.bool, torch.device("cpu")))
        node.meta["provenance"] = Provenance("")
        self.inputs.append(Input(Kind.CONSTANT, (name,), node))
        self.free[symbol.name] = at, place, more
        return fake.shape[0] - more

    def _is_real_valued(self, call: TapeCall) -> bool:
        tensors = (*call.operands, *call.results)
        return self.may_vary(call.form.op) and any(each.dtype.is_floating_point for each in tensors)

    def _pattern(
        self,
        calls: Sequence[TapeCall],
        sizes: list[Any],
        operands: list[Tensor],
        results: list[Tensor],
        is_free: bool,
    ) -> _Pattern:
        for result, likes in zip(results, zip(*(call.results for call in calls), strict=True), strict=True):
            for size, series in zip(
                result.shape, zip(*(each.shape for each in likes), strict=True), strict=True
            ):
                if len(set(series)) > 1:
                    self._sizes.setdefault(series, size)
        numbers = [
            next(self._numbers) if is_free or len(set(map(repr, series))) > 1 else series[-1]
            for series in zip(*(call.numbers for call in calls), strict=True)
        ]
        new = map(_symbolic_geometry, results)
        output = map_results(lambda like: next(new) if type(like) is Geometry else like, calls[-1].output)
        geometries = tuple(map(_symbolic_geometry, operands))
        return _Pattern(calls[-1], tuple(map(_symbolic, sizes)), numbers, geometries, output)


def _symbolic(size: Any) -> Any:
    return expression(size) if isinstance(size, torch.SymInt) else size


def _symbolic_geometry(fake: Tensor) -> Geometry:
    shape, strides = (tuple(map(_symbolic, each)) for each in (fake.shape, fake.stride()))
    return Geometry(shape, strides, fake.dtype, fake.device)


def _place_numbers(graph: fx.Graph, patterns: Sequence[_Pattern]) -> None:
    """Notes each symbol on its call's node. One that tracing has turned into anything else is fixed again."""
    nodes: dict[int, list[fx.Node]] = {}
    for node in graph.nodes:
        if isinstance(node.target, Operator) and (at := provenance(node).call) >= 0 and patterns[at].numbers:
            nodes.setdefault(at, []).append(node)

    def takers(at: int) -> list[fx.Node]:
        call = patterns[at].call
        name, wanted = (
            call.form.op.overloadpacket.__name__,
            dict(zip(call.form.numbers, call.numbers, strict=True)),
        )
        alike = (each for each in nodes[at] if each.target.overloadpacket.__name__ == name.removesuffix("_"))  # type: ignore[union-attr]
        found = ((each, named_arguments(each.target, each.args, each.kwargs)) for each in alike)  # type: ignore[arg-type]
        return [each for each, given in found if all(given.get(k) == v for k, v in wanted.items())]

    placed = {at: takers(at) for at in nodes}
    for at, own in placed.items():
        if len(own) != 1:
            patterns[at].numbers = list(patterns[at].call.numbers)
    for at, own in placed.items():
        numbers = zip(patterns[at].call.form.numbers, patterns[at].numbers, strict=True)
        if symbols := {name: each for name, each in numbers if isinstance(each, sympy.Symbol)}:
            own[0].meta["numbers"] = symbols


# --- Guessing a size's formula ---

_MOST_KNOWN = 16


def _fitted(series: Series, known: dict[Series, Any]) -> Any:
    """The simplest formula that gives the series, if any does: a multiple of a product, or a sum."""
    for scale, offset, terms in _formulas(series, list(known)[:_MOST_KNOWN]):
        columns = zip(series, *(map(math.prod, zip(*term, strict=True)) for term in terms), strict=True)
        if all(size == scale * sum(products) + offset for size, *products in columns):
            return scale * sum(math.prod(map(known.__getitem__, term)) for term in terms) + offset
    return None


def _formulas(series: Series, known: list[Series]) -> Iterator[tuple[int, int, Sequence[Sequence[Series]]]]:
    """Each is scale * (a sum of products) + offset, and fits the first tape."""
    products = [each for count in (1, 2, 3) for each in itertools.combinations_with_replacement(known, count)]
    for term in products:
        yield series[0] // (math.prod(each[0] for each in term) or 1), 0, [term]
    for scale, each in itertools.product((1, -1), known):
        yield scale, series[0] - scale * each[0], [[each]]
    for first, second in itertools.combinations(known, 2):
        yield 1, series[0] - first[0] - second[0], [[first], [second]]
    for each in known:
        other = next(at for at, size in enumerate(each) if size != each[0])
        scale = (series[other] - series[0]) // (each[other] - each[0])
        yield scale, series[0] - scale * each[0], [[each]]

"""Intercepts each operator before the tracer: finds inputs, rewrites RNG calls, and records provenance."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from shardwise._torch import tracing
from shardwise._torch.operators import written_tensors
from shardwise._torch.tracing import Fakes, OpOverload, Tape, TorchDispatchMode
from shardwise.graph.trace import rng
from shardwise.graph.trace.diagnosis import Untraceable, is_refusal
from shardwise.graph.trace.record import MODEL_STATE, Input, Kind, Phase, Provenance


@dataclass(frozen=True, eq=False)
class TracedInput:
    """An input, the fake tensor that is traced, and the real one that it stands for."""

    input: Input
    fake: Tensor
    real: Tensor | None


class Recorder(TorchDispatchMode):
    """Runs below autograd and above the tracer, in forward and in backward."""

    def __init__(self, tape: Tape, fakes: Fakes, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sources: list[TracedInput] = []
        self.running: list[str] = []
        self.phase = Phase.FORWARD
        self.reached: dict[int, TracedInput] = {}  # by the id of a real tensor that an operator was given
        self._tape = tape
        self._fakes = fakes
        self._device = device
        self._by_real: dict[int, TracedInput] = {}
        self._written: set[torch.UntypedStorage] = set()
        self._numbers = [tracing.forward_number()]  # of autograd nodes, ascending
        self._makers: list[fx.Node | None] = [None]  # the graph node that made each
        self._seed = fakes.tensor((), torch.int64, device)
        self.add(Kind.SEED, ["seed"], self._seed)

    def add(self, kind: Kind, names: Sequence[str], fake: Tensor, real: Tensor | None = None) -> TracedInput:
        node = self._tape.add_input(names[0], fake)
        node.meta["provenance"] = Provenance(names[0].rpartition(".")[0] if kind in MODEL_STATE else "")
        held = real if kind is Kind.OUTSIDE else None
        requires_grad = real is not None and real.requires_grad
        source = TracedInput(Input(kind, tuple(names), node, requires_grad, held), fake, real)
        self.sources.append(source)
        # A batch's tensor that is also reached from outside will not be part of the next batch.
        if real is not None and kind is not Kind.BATCH:
            self._by_real[id(real)] = source
        return source

    def wrote(self, source: TracedInput) -> bool:
        return source.fake.untyped_storage() in self._written

    def faked(self, value: Any) -> Any:
        """`value`, with an input of the graph in place of each real tensor."""
        if isinstance(value, list | tuple):
            return [self.faked(item) for item in value]
        if not isinstance(value, Tensor) or self._fakes.owns(value):
            return value
        if tracing.is_fake(value):
            raise Untraceable(
                "it reads a tensor that was cached during an earlier capture", "Clear that cache"
            )
        source = self._by_real.get(id(value))
        if source is None:
            count = sum(each.input.kind is Kind.OUTSIDE for each in self.sources)
            fake = self._fakes.tensor(
                value.shape, value.dtype, self._device if value.is_meta else value.device
            )
            source = self.add(Kind.OUTSIDE, [f"outside[{count}]"], fake, value)
        self.reached[id(value)] = source
        return source.fake

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:  # two calls in three, and never part of the graph
            return tracing.fake_device(args[0]) or op(*args)
        if op is not torch.ops.aten.lift_fresh.default:
            args = self.faked(args)
            kwargs = {name: self.faked(value) for name, value in kwargs.items()}
        self._written.update(each.untyped_storage() for each in written_tensors(op, args, kwargs))
        if rng.is_random(op, args, kwargs):
            result = rng.rewrite_random_op(op, args, kwargs, self._seed)
        else:
            result = op(*args, **kwargs)
        self.note_provenance()
        return result

    def note_provenance(self) -> None:
        """Gives a provenance to the nodes that have none yet."""
        fresh = []
        for node in reversed(self._tape.graph.nodes):
            if "provenance" not in node.meta:
                fresh.append(node)
            elif node.op != "placeholder":
                break
        if not fresh:
            return
        found = self._provenance()
        for node in fresh:
            node.meta["provenance"] = found
        number = tracing.forward_number()
        if number > self._numbers[-1] and (found.phase is Phase.FORWARD or found.recomputed):
            self._numbers.append(number)
            self._makers.append(next((n for n in fresh if isinstance(n.target, OpOverload)), fresh[0]))

    def _provenance(self) -> Provenance:
        module = self.running[-1] if self.running else ""
        if self.phase is Phase.FORWARD:
            return Provenance(module)
        if self.running or torch.is_grad_enabled():
            return Provenance(module, Phase.BACKWARD, recomputed=True)
        number = tracing.backward_number()
        # An operator may make several autograd nodes, and only its last was noted.
        index = len(self._numbers) if number is None else bisect.bisect_left(self._numbers, number)
        maker = self._makers[index] if index < len(self._makers) else None
        return Provenance(maker.meta["provenance"].module if maker else "", Phase.BACKWARD, maker)


_LEAVES_TORCH = ("a tensor's values leave torch, for NumPy or a list", "Compute with torch's operators")
_BYPASSES: dict[object, tuple[str, str]] = {
    Tensor.numpy: _LEAVES_TORCH,
    Tensor.__array__: _LEAVES_TORCH,
    Tensor.data.__set__: ("it assigns to a tensor's `.data`", "Write `x.data.copy_(value)`"),  # type: ignore[attr-defined]
}


class NoBypass(TorchFunctionMode):
    """Refuses the calls whose effect would be missing from the graph."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._refusal: Exception | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        try:
            self._screen(func, args)
            return func(*args, **(kwargs or {}))
        except Exception as error:
            if self._refusal is None and is_refusal(error):
                self._refusal = error
            raise

    def raise_if_refused(self) -> None:
        """A step that catches a refusal goes on along a path that eager code would not take."""
        if self._refusal:
            raise self._refusal

    def _screen(self, func: Callable[..., Any], args: Any) -> None:
        if func in _BYPASSES:
            raise Untraceable(*_BYPASSES[func])
        if func is Tensor.tolist and not tracing.is_fake(args[0]):
            raise Untraceable(*_LEAVES_TORCH)
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and any(map(_lists_tensors, args)):
            raise Untraceable("it makes a tensor from the values of a list of tensors", "Use `torch.stack`")
        # In backward this is a reentrant checkpoint, whose gradients are collected with the rest.
        if func in (Tensor.backward, torch.autograd.backward) and self._recorder.phase is Phase.FORWARD:
            raise Untraceable("`loss_fn` calls `backward` itself", "Only return the loss")


def _lists_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(v, Tensor) or _lists_tensors(v) for v in value)

"""Runs a step's Python, once for each step, on tensors without values, and records a tape of its operators.

[Note: one run for each step] Python may read or change anything, so no guard could tell when its operators
will be the same. It therefore runs at every step, and only once, on the whole batch's true sizes. All else
is derived from the tape: the graph, its micro-batches, and its form for other sizes and numbers.

[Note: skipping backward] Torch's own backward pass follows from the forward one. So it is recorded only if
the forward calls are new, or if Python may take part in it, through a hook, a function or a checkpoint.

[Note: kept tensors] A stand-in to which Python still refers after the run is an output of the graph, and is
turned into a plain tensor once that has run. This is how the loss is returned, a list is appended to, and a
buffer is replaced. One that is a view of a real tensor becomes that view, and so follows later writes.
"""

import contextlib
import functools
import gc
import weakref
import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from shardwise._torch import autograd, tracing
from shardwise._torch.operators import Operator, functional_variant, name_set, written_tensors
from shardwise._torch.subclass import forbid_data_pointer, new_wrapper, set_geometry
from shardwise._torch.tracing import UncompiledMode, tensor_tables
from shardwise._torch.tree import leaves_by_path, map_tensors, map_with_path
from shardwise._utils.wording import user_line
from shardwise.fused_loss.heads import HeadSizes
from shardwise.graph.trace import rng
from shardwise.graph.trace.diagnosis import READS_A_VALUE, Untraceable, explaining
from shardwise.graph.trace.experts import as_operators
from shardwise.graph.trace.fused_loss import fusing_losses
from shardwise.graph.trace.recorder import NoBypass, Origins, check_differentiable, computed_before, loss_in
from shardwise.graph.trace.result import Kind, Phase
from shardwise.graph.trace.tape import (
    CallTable,
    Geometry,
    Handling,
    Link,
    Operand,
    Source,
    StandIn,
    Tape,
    TapeCall,
    Wiring,
    freeze,
    map_results,
    new_tensors,
    stale_error,
)
from shardwise.graph.trace.target import composites_for

aten = torch.ops.aten
_DETACH, _ALIAS, _LIFT = aten.detach.default, aten.alias.default, aten.lift_fresh.default
_MOST_TAPES = 256


class _ModuleTensors:
    """A context that gives the modules back the tensors that a step has replaced, if it fails."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._tables = [(own, own.copy()) for each in modules for own in tensor_tables(each)[1:]]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *_: object) -> None:
        for table, before in self._tables if kind else ():
            for name in [name for name, value in table.items() if type(value) is StandIn]:
                table[name] = before.get(name)


@dataclass(eq=False)
class Recording:
    """One run."""

    tape: Tape
    result: Any
    """What the function has returned."""
    tensors: dict[str, Tensor]
    """The inputs, other than the seed, the parameters and the batch."""
    lines: dict[str, str]
    """Where the script first read each of those that is not the model's."""
    kept: dict[str, list[StandIn]]
    """By the name of the output that they wait for. See [Note: kept tensors]."""
    kept_fields: dict[str, str]
    """For each of those outputs that is a tensor of the batch, its path."""
    made_trainable: dict[str, Tensor]
    """The batch's tensors on which the step has set `requires_grad`, by their paths. They are kept."""
    undoing_failure: _ModuleTensors

    def output_of(self, value: Any) -> str | None:
        return next((name for name, own in self.kept.items() if any(each is value for each in own)), None)

    def fill(self, outputs: Mapping[str, Tensor], loss_scale: float) -> None:
        stand_ins = [(each, outputs[name]) for name, own in self.kept.items() for each in own]
        stand_ins.sort(key=lambda pair: pair[0].view_of_output is None)  # Those may reorder their output.
        gradients = [(each, each.gradient) for each, _ in stand_ins if each.gradient is not None]
        for each, values in stand_ins:
            each.receive(each.view_of_output(values) if each.view_of_output else values)
        for each, gradient in gradients:
            each.grad = gradient / loss_scale


class StepRecorder:
    """Records the steps of one model."""

    def __init__(self, model: nn.Module, device: torch.device, heads: HeadSizes | None = None) -> None:
        self._model, self._device, self._heads = model, device, heads
        self.table = CallTable()
        self._wirings: dict[Any, Any] = {}
        """Equal ones are shared between tapes."""
        self._backward_passes: OrderedDict[Any, tuple[Any, ...]] = OrderedDict()
        self._run: _Run | None = None

    def preview(self, tensor: Tensor, field: Callable[[str], Tensor | None]) -> Tensor | None:
        """While recording: a tensor's values, if they follow from the batch, whose tensors `field` gives."""
        if type(tensor) is not StandIn:
            return tensor if type(tensor) is Tensor else None
        return self._run.known(tensor, field) if self._run else None

    def record(self, function: Callable[..., Any], batch: Any, *, gradients: bool) -> Recording:
        """`batch` may be on `meta`."""
        if self.table.is_full or len(self._wirings) > _MOST_TAPES:
            for cache in (self.table, self._wirings, self._backward_passes):
                cache.clear()
        modules = dict(self._model.named_modules())
        with contextlib.ExitStack() as stack:
            stack.enter_context(undoing_failure := _ModuleTensors(modules.values()))
            stack.enter_context(explaining(scripts_too=False))
            stack.enter_context(tracing.as_when_traced())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(gradients))
            stack.enter_context(rng.counting_sites())
            stack.enter_context(composites_for(self._device))
            stack.enter_context(as_operators(modules))
            run = self._run = _Run(self.table, self._model, self._device)
            stack.callback(setattr, self, "_run", None)
            stack.enter_context(run.origins.following(modules))
            torch.clear_autocast_cache()  # Its casts are of another run.
            stack.callback(torch.clear_autocast_cache)
            batch = map_tensors(run.batch_tensor, batch, "batch")
            with run, run.screen:
                with fusing_losses(self._heads, run.origins):
                    result = function(self._model, batch)
                loss = loss_in(leaves_by_path(result, "result"))
                outputs = {"loss": run.value_of(loss)}
                found = self._backward(run, loss) if gradients else ()
            run.screen.raise_if_refused()
            run.check_borrowed()
            # Autograd's nodes go with the loss, and with them the stand-ins that only they refer to.
            result = map_with_path(run.returned, result, "")
            made_trainable = run.made_trainable(batch) if gradients else {}
            del loss, batch
            kept = run.kept(outputs)
        wiring = Wiring(run.sources(), tuple(run.links), tuple(outputs.items()), found)
        tape = Tape(self._wirings.setdefault(wiring, wiring), tuple(run.geometries), tuple(run.calls))
        fields = {name: path for name in kept if (path := run.path_in_batch(outputs[name]))}
        return Recording(
            tape, result, run.tensors(), run.lines, kept, fields, made_trainable, undoing_failure
        )

    def _backward(self, run: "_Run", loss: Tensor) -> tuple[tuple[str, int | None], ...]:
        """The value of each gradient. See [Note: skipping backward]."""
        check_differentiable(loss)
        if run.has_python_in_backward():
            return run.differentiate(loss)
        forward = run.sources(), tuple(run.links), tuple(run.gradient_flags), run.value_of(loss)
        key = self._wirings.setdefault(forward, forward), tuple(run.calls)
        if known := self._backward_passes.get(key):
            self._backward_passes.move_to_end(key)
            run.calls += known[0]
            run.links += known[1]
            return known[2]  # type: ignore[no-any-return]
        start, inputs, found = len(run.calls), len(run.geometries), run.differentiate(loss)
        if len(run.geometries) > inputs:  # It has made a constant, which only a run can do.
            return found
        links = tuple(run.links[start:])
        self._backward_passes[key] = tuple(run.calls[start:]), self._wirings.setdefault(links, links), found
        if len(self._backward_passes) > _MOST_TAPES:
            self._backward_passes.popitem(last=False)
        return found


_REACH_BACKWARD = (
    Tensor.register_hook,
    Tensor.retain_grad,
    Tensor.requires_grad_,
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    Tensor.grad_fn.__get__,  # type: ignore[union-attr]
    torch.autograd.grad,
)


_COMMON = name_set(
    """
    __get__ size dim numel is_contiguous __getitem__ view reshape transpose permute contiguous expand
    unsqueeze split cat to float type_as add sub mul div neg pow __pow__ __rsub__ mean rsqrt tanh relu gelu
    silu softmax layer_norm rms_norm linear addmm matmul __matmul__ embedding
    """
)
"""Functions that are recorded the same without `python_kernels`, which would take half as long again."""


@functools.lru_cache(maxsize=4096)
def _is_common(func: Callable[..., Any]) -> bool:
    is_torchs = (getattr(func, "__module__", None) or "torch").partition(".")[0] == "torch"
    return is_torchs and getattr(func, "__name__", "") in _COMMON and func not in _REACH_BACKWARD


class _Screen(NoBypass):
    def __init__(self, origins: Origins[int]) -> None:
        super().__init__(origins)
        self.reaches_backward = False
        self._retained: list[tuple[weakref.ref[StandIn], int]] = []

    def _call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if _is_common(func):
            return func(*args, **kwargs)
        self.reaches_backward |= func in _REACH_BACKWARD or bool(kwargs.get("requires_grad"))
        if func is Tensor.retain_grad and type(tensor := args[0]) is StandIn and not tensor.is_leaf:
            return None if tensor.keeps_grad else self._retain_grad(tensor)
        if func is torch.autograd.grad:
            self.follow_writes()
        with tracing.python_kernels():
            return super()._call(func, args, kwargs)

    def follow_writes(self) -> None:
        """A retained gradient is that of the tensor's latest values."""
        retained, self._retained = self._retained, []
        for ref, version in retained:
            if (tensor := ref()) is not None and autograd.version(tensor) != version:
                self._retain_grad(tensor)
            else:
                self._retained.append((ref, version))

    def _retain_grad(self, tensor: StandIn) -> None:
        """Torch's own way holds a reference that would keep it from becoming a plain tensor."""

        def keep(gradient: Tensor) -> None:
            if (own := ref()) is not None and autograd.version(own) == version:
                total = gradient if own.gradient is None else own.gradient + gradient
                own.grad = own.gradient = total

        ref, version, tensor.keeps_grad = weakref.ref(tensor), autograd.version(tensor), True
        tensor.register_hook(keep)  # type: ignore[no-untyped-call]
        self._retained.append((ref, version))


class _Run(UncompiledMode):
    """Runs below autograd, in forward and in backward. No operator computes anything."""

    def __init__(self, table: CallTable, model: nn.Module, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.origins = Origins[int]()
        self.screen = _Screen(self.origins)
        self.calls: list[TapeCall] = []
        self.links: list[Link] = []
        self.gradient_flags: list[bool] = []
        """Of each forward call and its operands. Together they decide what autograd differentiates."""
        self.geometries: list[Geometry] = []
        self.lines: dict[str, str] = {}
        self._table, self._device, self._token = table, device, object()
        self._inputs: list[tuple[Kind, str, Tensor]] = []
        self._values: dict[Any, int] = {}
        """Of the inputs that are real, by their ids and by their memory."""
        self._twins: list[Tensor] = []
        """Those that are the same memory as an input. They must outlive their ids."""
        self._borrowed: list[tuple[str, Tensor, int]] = []
        self._returned: list[StandIn] = []
        self._makers: list[int] = []
        self._made: list[weakref.ref[StandIn]] = []
        self._count = 0
        self._is_drawing = self._has_callbacks = False
        self._buffers = {id(tensor): name for name, tensor in model.named_buffers()}
        self._seed = self._given(Kind.SEED, "seed", torch.empty((), dtype=torch.int64, device="meta"))
        for name, parameter in model.named_parameters():
            self._reach(Kind.PARAMETER, name, parameter)

    # --- Inputs and outputs ---

    def batch_tensor(self, path: str, like: Tensor) -> StandIn:
        return self._given(Kind.BATCH, path, like)

    def made_trainable(self, batch: Any) -> dict[str, Tensor]:
        names = {
            -1 - at: name
            for at, (kind, name, leaf) in enumerate(self._inputs)
            if kind is Kind.BATCH and not leaf.requires_grad
        }
        found = (each for each in leaves_by_path(batch, "").values() if type(each) is StandIn)
        return {
            names[each.value]: each
            for each in found
            if each.value in names and each.requires_grad and each.is_leaf
        }

    def _given(self, kind: Kind, name: str, like: Tensor) -> StandIn:
        self.geometries.append(geometry := Geometry.of(like)._replace(device=self._device))
        leaf = self._stand_in(geometry, -len(self.geometries)).requires_grad_(like.requires_grad)
        self._made.pop()  # This run refers to it, so the step gets an alias, which it may keep.
        self._inputs.append((kind, name, leaf))
        if not like.requires_grad:
            return self.alias(leaf)
        with self:
            return aten.alias(leaf)  # type: ignore[no-any-return]

    def _reach(self, kind: Kind, name: str, tensor: Tensor) -> int:
        self.geometries.append(Geometry.of(tensor))
        self._inputs.append((kind, name, tensor))
        return self._values.setdefault(id(tensor), -len(self._inputs))

    def value_of(self, tensor: Any) -> int:
        """Its number on the tape. A real tensor becomes an input."""
        if type(tensor) is StandIn:
            if tensor.run is not self._token:
                raise stale_error()
            return tensor.value
        if value := self._values.get(id(tensor)):
            return value
        with autograd.no_function_modes():
            is_plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.requires_grad
            geometry = Geometry.of(tensor)
            memory = (tensor.data_ptr(), geometry) if is_plain and tensor.numel() else id(tensor)
            if value := self._values.get(memory):  # As a weight and its entry in a `state_dict()` are.
                self._twins.append(tensor)
                return self._values.setdefault(id(tensor), value)
            if not (name := self._buffers.get(id(tensor))):
                self.lines[name := f"outside[{len(self.lines)}]"] = user_line()
                if is_plain and (checksum := _checksum_if_borrowed(tensor)) is not None:
                    self._borrowed.append((name, tensor, checksum))
            kind = Kind.OUTSIDE if name in self.lines else Kind.BUFFER
            return self._values.setdefault(memory, self._reach(kind, name, tensor))

    def _geometry_of(self, tensor: Any) -> Geometry:
        return tensor.geometry if type(tensor) is StandIn else self.geometries[-1 - self.value_of(tensor)]

    def alias(self, tensor: Tensor) -> StandIn:
        return self._stand_in(self._geometry_of(tensor), self.value_of(tensor))

    def _stand_in(self, geometry: Geometry, value: int) -> StandIn:
        shape, strides, dtype, device = geometry
        made: StandIn = new_wrapper(StandIn, shape, strides, 0, None, dtype, torch.strided, device)
        forbid_data_pointer(made)
        made.value, made.geometry, made.run = value, geometry, self._token
        self._made.append(weakref.ref(made))
        return made

    def check_borrowed(self) -> None:
        """The graph reads its inputs after the step's Python has ended."""
        for name, tensor, checksum in self._borrowed:
            if _checksum_if_borrowed(tensor) != checksum:
                raise Untraceable(
                    f"the array behind the tensor that is read at {self.lines[name]} is changed after that",
                    "Call torch.from_numpy again after each change, or change the array between steps",
                )

    def sources(self) -> tuple[Source, ...]:
        with autograd.no_function_modes():
            return tuple([Source(kind, name, t.requires_grad, t.is_leaf) for kind, name, t in self._inputs])

    def tensors(self) -> dict[str, Tensor]:
        given = (Kind.SEED, Kind.PARAMETER, Kind.BATCH)
        return {name: tensor for kind, name, tensor in self._inputs if kind not in given}

    def returned(self, _: str, leaf: Any) -> Any:
        """What the script gets for a leaf of the function's result."""
        if type(leaf) is not StandIn:
            return leaf
        self._returned.append(self.alias(leaf))
        self._made.pop()
        return self._returned[-1]

    def kept(self, outputs: dict[str, int]) -> dict[str, list[StandIn]]:
        """Adds an output for each value that Python has kept. See [Note: kept tensors]."""
        self._seed = None  # type: ignore[assignment]
        waiting, referred = list(self._returned), list[StandIn]()
        if self._referred_to():
            gc.collect(0)  # The collector is off, so the run's dead cycles are all in that generation.
            referred = self._referred_to()
        sharers = Counter(self._root(value) for value in {each.value for each in referred})
        for each in referred:
            with _AliasesOnly(self):  # Torch takes a view anew if its base has been written to.
                is_leaf = each.is_leaf
            if is_leaf and each.grad is not None:
                each.gradient = gradient = self.alias(each.grad)
                waiting += [each, gradient]
            elif (root := self._root(each.value)) < 0 and self._is_outside_the_step(root):
                each.receive(self._computed(each.value, {}))
            else:
                # A later write to one must show in the others.
                if (sharers[root] > 1 or self.path_in_batch(root)) and each.value != root:
                    each.view_of_output, each.value = functools.partial(self._view, each.value, root), root
                waiting.append(each)
        names, kept = {value: name for name, value in outputs.items()}, dict[str, list[StandIn]]()
        for each in sorted(waiting, key=lambda each: each.value):
            name = names.setdefault(each.value, f"result[{len(names)}]")
            outputs[name] = each.value
            kept.setdefault(name, []).append(each)
        return kept

    def _view(self, value: int, root: int, output: Tensor) -> Tensor:
        if root >= 0:
            like = self.calls[at := self._maker(root)].results[root - self._makers.index(at)]
        else:
            like = self.geometries[-1 - root]
        if output.stride() != like.strides:
            output.data = output.new_empty_strided(like.shape, like.strides).copy_(output)
        return self._computed(value, {root: output})

    def _referred_to(self) -> list[StandIn]:
        refs: list[Any] = [ref for ref in self._made if ref() is not None]
        return [ref() for ref in [ref for ref in refs if autograd.python_references(ref)]]

    def path_in_batch(self, value: int) -> str | None:
        return (
            self._inputs[-1 - value][1] if value < 0 and self._inputs[-1 - value][0] is Kind.BATCH else None
        )

    def _is_outside_the_step(self, value: int) -> bool:
        return self._inputs[-1 - value][0] not in (Kind.SEED, Kind.BATCH, Kind.CONSTANT)

    # --- Values that are known already ---

    def _read(self, scalar: Tensor) -> Any:
        if (values := self.known(scalar, lambda _: None)) is None:
            raise Untraceable(*READS_A_VALUE)
        return values.item()

    def known(self, tensor: Tensor, field: Callable[[str], Tensor | None]) -> Tensor | None:
        """It must need no parameter or seed, nothing that the step has written to, and only such tensors of
        the batch as `field` gives."""
        writes = (
            each for each in zip(self.calls, self.links, strict=True) if each[0].handling is Handling.WRITE
        )
        written = {self._root(value) for call, link in writes for value in _written_values(call, link[0])}
        needed, fields = [self.value_of(tensor)], {}
        for value in needed:
            if (path := self.path_in_batch(value)) and (given := field(path)) is not None:
                fields[value] = given
            elif value < 0 and type(self._inputs[-1 - value][2]) not in (Tensor, nn.Parameter):
                return None
            if self._root(value) in written:
                return None
            needed += set(self.links[self._maker(value)][0]).difference(needed) if value >= 0 else ()
        return self._computed(needed[0], fields)

    def _computed(self, value: int, known: dict[int, Tensor]) -> Tensor:
        if value < 0:
            return known.get(value, self._inputs[-1 - value][2])
        if value not in known:
            call, first = self.calls[at := self._maker(value)], self._makers.index(at)
            operands = [self._computed(each, known) for each in self.links[at][0]]
            with autograd.no_function_modes(), tracing.untraced(), torch.no_grad():
                args, kwargs = call.form.bind(operands, call.sizes, call.numbers)
                known.update(enumerate(new_tensors(call, call.form.op(*args, **kwargs)), first))
        return known[value]

    def _maker(self, value: int) -> int:
        if value >= len(self._makers):
            self._makers = [at for at, call in enumerate(self.calls) for _ in call.results]
        return self._makers[value]

    def _root(self, value: int) -> int:
        """The value whose memory it is."""
        while value >= 0 and self.calls[at := self._maker(value)].form.op.is_view:
            value = self.links[at][0][0]
        return value

    # --- Operators ---

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_in_function = autograd.in_custom_function() and not self.origins.is_in_own_function
        if is_in_function or autograd.outer_saved_tensor_hooks():
            self._has_callbacks = True
        if op is _DETACH or op is _ALIAS:
            return self.alias(args[0])
        if handler := _HANDLERS.get(id(op)):
            return handler(self, *args)
        tensors: list[Tensor] = []
        keywords = tuple(kwargs) if kwargs else ()
        frozen = freeze((*args, *kwargs.values()) if kwargs else args, tensors, self._geometry_of)
        if (call := self._table.calls.get(key := (id(op), frozen, keywords))) is None:
            if op.namespace == "profiler":
                return op(*args, **kwargs or {})
            if torch.Tag.inplace_view in op.tags:
                return self._view_in_place(op, args, kwargs or {})
            call = self._table.add(key, op, frozen, keywords)
        if call.handling is Handling.DRAW and not self._is_drawing:
            return self._draw(op, args, kwargs or {})
        module, phase, maker, recomputed = self.origins.of(len(self.calls))
        self.calls.append(call)
        operands = tuple(map(self.value_of, tensors))
        self.links.append((operands, module, phase, -1 if maker is None else maker, recomputed))
        if phase is Phase.FORWARD:
            with autograd.no_function_modes():
                self.gradient_flags += [torch.is_grad_enabled(), *[each.requires_grad for each in tensors]]
        if type(output := call.output) is Geometry:
            self._count += 1
            return self._stand_in(output, self._count - 1)
        return map_results(functools.partial(self._result, tensors), output)

    def _result(self, operands: list[Tensor], like: Any) -> Any:
        if type(like) is not Geometry:
            return operands[like] if type(like) is Operand else like
        self._count += 1
        return self._stand_in(like, self._count - 1)

    def _draw(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        self._is_drawing = True
        try:
            with self:
                return rng.rewrite_random_op(op, args, kwargs, self._seed)
        finally:
            self._is_drawing = False

    def _view_in_place(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Tensor:
        target, variant = args[0], functional_variant(op)
        if not (variant and variant.is_view and type(target) is StandIn):
            raise Untraceable(
                f"{op} changes a tensor's shape in place", "Use the operator that returns a view"
            )
        view = self.__torch_dispatch__(variant, (), args, kwargs)
        with autograd.no_function_modes():
            set_geometry(target, view)
        target.value, target.geometry = view.value, view.geometry
        return target

    def _lift(self, constant: Tensor) -> Tensor:
        """For `torch.tensor(...)`, whose values may be others at each step."""
        with autograd.no_function_modes(), tracing.untraced():
            copy = constant.clone()  # `from_numpy` shares the array's memory, which its owner may refill.
            value = self._reach(Kind.CONSTANT, f"constant[{len(self._inputs)}]", copy)
        return self._stand_in(self.geometries[-1], value)

    # --- The backward pass ---

    def has_python_in_backward(self) -> bool:
        with autograd.no_function_modes():
            has_hooks = any(autograd.gradient_hooks(tensor) for _, _, tensor in self._inputs)
        return has_hooks or self._has_callbacks or self.screen.reaches_backward

    def differentiate(self, loss: Tensor) -> tuple[tuple[str, int | None], ...]:
        """Takes each gradient just before it would be added to `.grad`, as `recorder.differentiate` does."""
        gradients: dict[str, Tensor | None] = {}

        def collect(name: str, leaf: Tensor, arrived: Sequence[Tensor | None]) -> tuple[None, ...]:
            for gradient in arrived:
                if gradient is not None and not leaf.is_leaf:
                    raise computed_before(f"the tensor read at {self.lines.get(name, name)}", leaf.shape)
                if gradient is not None:
                    gradients[name] = gradient if (earlier := gradients[name]) is None else earlier + gradient
            return (None,) * len(arrived)

        if self._has_callbacks:  # A custom function may return a gradient for a tensor that it never read.
            for leaf in autograd.leaves_behind(loss):
                self.value_of(leaf)
        nodes = []  # One that no other refers to, as in a reentrant checkpoint, would go with its hook.
        with contextlib.ExitStack() as hooks:
            with autograd.no_function_modes(), _AliasesOnly(self), torch.enable_grad():
                for _, name, leaf in self._inputs:
                    if leaf.requires_grad:
                        gradients[name] = None
                        nodes.append(node := get_gradient_edge(leaf).node)
                        hooks.enter_context(node.register_prehook(functools.partial(collect, name, leaf)))
            self.screen.follow_writes()
            self.origins.phase = Phase.BACKWARD
            tracing.run_backward(loss)
        return tuple(
            (name, None if each is None else self.value_of(each)) for name, each in gradients.items()
        )


class _AliasesOnly(UncompiledMode):
    """Torch finds a leaf's node by taking a view of it, which is no part of the step."""

    def __init__(self, run: _Run) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run = run

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run.alias(args[0])


_HANDLERS: dict[int, Callable[[_Run, Tensor], Any]] = {
    id(_LIFT): _Run._lift,
    id(aten._local_scalar_dense.default): _Run._read,
}


def _checksum_if_borrowed(tensor: Tensor) -> int | None:
    """For a tensor on another library's memory, to which torch sees no write.

    A parameter is not read: the weights of a frozen model lie in the file that they were mapped from.
    """
    if not tensor.is_cpu or type(tensor) is nn.Parameter or tensor.layout is not torch.strided:
        return None
    if tensor.untyped_storage().resizable():
        return None
    with tracing.untraced():
        return zlib.crc32(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)


def _written_values(call: TapeCall, operands: Sequence[int]) -> list[int]:
    marks = [torch.empty(0) for _ in operands]
    written = written_tensors(call.form.op, *call.form.bind(marks, call.sizes, call.numbers))
    return [
        value for value, mark in zip(operands, marks, strict=True) if any(mark is each for each in written)
    ]

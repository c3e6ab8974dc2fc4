"""Runs the modules that treat each row alone on plain local tensors, at full speed.

[Note: verifying] The first time that a module is given global tensors of some kind, it runs on them, while an
`Observer` notes what stands against local rows: a reduction over rows, a write to a buffer, a random draw, a
tensor that is stored outside the result. If anything does, that run counts, and the module goes on with
global tensors. Its children are verified in their turn. Otherwise the run is undone and made again on local
rows. It is a **local block** if both runs agree, which also catches `x / len(x)`.

[Note: verifying by values] The rules cannot follow routing, or a kernel that reads memory. Such a module is
compared in another way: its own rows run alone, after rows of NaN, and before rows of greater values.
If a kernel fails that test, every rank runs the module on all the rows.

[Note: guarding] A local block's later calls are watched by a `Guard`, and the ranks then compare what they
saw. If the call sites and branches of all ranks together are not a combination that has been verified, all
undo the run and verify the module again. A compiled block hides its calls, so there a new graph does that.
A branch on `len(x)` would go by the local length, so a path that may branch on the number of rows is
verified again for each new number.

[Note: dropout] A block that has dropout draws one seed from the script's generator, and its masks from a
stream made of that seed and the rank. So the ranks' generators stay equal, and a checkpoint that restores
them gets the same masks.
"""

import contextlib
import enum
import gc
import inspect
import logging
import zlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from shardwise._torch import autograd, compiling
from shardwise._torch.subclass import is_about_data_pointer
from shardwise._torch.tree import Path
from shardwise._utils import rng
from shardwise._utils.host import large_blocks_outside_the_heap
from shardwise._utils.wrap_forward import Forward
from shardwise.eager.batch_norm import takes_statistics
from shardwise.eager.call_tracers import Guard, Made, Observer, Stopped, thread, traced_by
from shardwise.eager.module_call import Layouts, ModuleCall, Neighbours, Result, RowChange, RowDim, halved
from shardwise.eager.snapshot import FullSnapshot, Mutables, Snapshot
from shardwise.engine.base import Hook
from shardwise.engine.batch_group import PER_RANK_REMEDY, in_step, watched
from shardwise.engine.batch_tensor import BatchTensor, NoMemory, shard_spec
from shardwise.errors import CollectiveMismatch, ShardwiseError, UsageError

_log = logging.getLogger(__name__)

Compiler = Callable[[Forward], Forward]

_MOST_PATHS = 32
"""A module that takes more goes back to global tensors if it can, since each must be verified."""


_ELEMENTWISE = (nn.Identity, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)
"""These are one operator, which is quicker on global tensors than a block's two boundaries."""
_ROW_WISE: dict[type, Callable[[Any, int], int]] = {
    nn.Linear: lambda _, ndim: ndim - 1,
    **dict.fromkeys((nn.LayerNorm, nn.RMSNorm), lambda norm, ndim: ndim - len(norm.normalized_shape)),
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), lambda conv, ndim: ndim - len(conv.stride) - 1),
    nn.GroupNorm: lambda _, ndim: 1,
}
"""Layers that need no verifying. For each, how many of its input's first dimensions may have the rows."""


def may_be_block(module: nn.Module) -> bool:
    """No tracer sees inside a scripted module."""
    return type(module) not in _ELEMENTWISE and not isinstance(module, torch.jit.ScriptModule)


class Host(Protocol):
    """What the engine does for the blocks."""

    def exchange(self, note: Any) -> list[Any]: ...

    def is_parameter(self, tensor: Tensor) -> bool: ...

    def note_global_call(self) -> None: ...


class Fallback(enum.Enum):
    """How a module that is no local block runs."""

    GLOBAL = "on global tensors"
    GATHERED = "on all the rows"


@dataclass
class Verified:
    """How a local block runs for one kind of call, and the paths through it that are known."""

    splits_plain_rows: bool
    layouts: Layouts
    has_dropout: bool
    mutables: Mutables
    deciding: set[int]
    """The sites of branches on all the rows, such as `if done.all()`, for which the order matters too."""
    sites: set[int] = field(default_factory=set)
    storing_sites: set[int] = field(default_factory=set)
    """Those whose results outlive the call, such as a cached table. They do not depend on the rows."""
    paths: dict[int | None, set[frozenset[int]]] = field(default_factory=dict)
    """By the number of rows for which they hold. Those that hold for any are under None."""

    @property
    def reads_length(self) -> bool:
        return any(length is not None for length in self.paths)

    def paths_for(self, length: int) -> set[frozenset[int]]:
        return self.paths.get(None, set()) | self.paths.get(length, set())

    def add(self, earlier: "Verified | Fallback | None") -> None:
        """Keeps what was known before, if that was to be run in the same way."""
        if not isinstance(earlier, Verified) or any(
            self.layouts.get(k, v) != v for k, v in earlier.layouts.items()
        ):
            return
        if (earlier.splits_plain_rows, earlier.has_dropout) == (self.splits_plain_rows, self.has_dropout):
            self.layouts |= earlier.layouts
            self.deciding |= earlier.deciding
            self.sites |= earlier.sites
            self.storing_sites |= earlier.storing_sites
            for length, paths in earlier.paths.items():
                self.paths.setdefault(length, set()).update(paths)


class Block:
    """A module, or its compiled entry, with what is known of it."""

    def __init__(self, module: nn.Module, name: str, *, is_compiled: bool) -> None:
        self.name, self.module, self.modules = name, module, list(module.modules())
        self._hooked = self.modules if is_compiled else self.modules[1:]
        self.ways: dict[Hashable, Verified | Fallback] = {}
        """By the signature of the call."""
        self.has_run = False
        self.compiler: Compiler | None = None
        """That of a compiled module around it, which is no local block itself."""

    @property
    def has_hooks(self) -> bool:
        """Inside the call. A hook may store an activation at any time, with no call for a guard to see."""
        return autograd.has_hooks(self._hooked, Hook)

    def signature(self, call: ModuleCall) -> Hashable:
        modes = tuple([each.training for each in self.modules])
        return call.signature, modes, self.has_hooks, self._has_own_parameters

    def is_row_wise(self, call: ModuleCall, forward: Forward) -> bool:
        """Whether it is a stock layer with weights of its own, which treats these rows alone."""
        leading = _ROW_WISE.get(type(self.module))
        if leading is None or len(call.tensors) > 1 or not self._has_own_parameters:
            return False
        is_stock = inspect.ismethod(forward) and forward.__func__ is type(self.module).forward
        has_others = any(isinstance(each, Tensor) for each in vars(self.module).values())
        return is_stock and not has_others and call.rows.dim < leading(self.module, call.tensors[0].ndim)

    @property
    def _has_own_parameters(self) -> bool:
        """False under `functional_call`, whose tensors may have been computed from the whole batch."""
        tables = (dict.values(autograd.own_parameters(each)) for each in self.modules)
        return all(each is None or isinstance(each, nn.Parameter) for table in tables for each in table)


class _Forwards(NamedTuple):
    eager: Forward
    fast: Forward
    """The same, unless the module is compiled."""


class _Attempt(NamedTuple):
    """A run on local rows."""

    result: Result | None
    path: int | None = None
    """A digest of the call sites and branches. None if the run has failed."""
    shapes: int | None = None
    """A digest of the results' global shapes, on which the ranks must agree."""


class LocalBlocks:
    def __init__(
        self,
        host: Host,
        without_hooks: Callable[[nn.Module, Forward], Forward],
        model: nn.Module,
        device: torch.device,
        seed: Callable[[], int],
        *,
        has_global_dropout: bool,
    ) -> None:
        self.host, self.device, self.has_global_dropout = host, device, has_global_dropout
        self.local_norms: set[nn.Module] = set()
        """The BatchNorms that are to take the statistics of each rank's own rows."""
        self._seed, self._without_hooks = seed, without_hooks
        self._names = {module: name or "the model" for name, module in model.named_modules()}
        self._blocks: dict[tuple[nn.Module, bool], Block] = {}
        self._compiler: Compiler | None = None

    def forward(self, module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """For an `Override` of any module's `forward`."""
        if torch.compiler.is_dynamo_compiling():
            if not any(isinstance(each, BatchTensor) for each in (*args, *kwargs.values())):
                return forward(*args, **kwargs)
            return compiling.outside_the_graph(self.call, module, forward, None, args, kwargs)
        if type(watched.listener) is Guard:
            return forward(*args, **kwargs)
        return self.call(module, forward, None, args, kwargs)

    def call(
        self, module: nn.Module, eager: Forward, compiled: Forward | None, args: Any, kwargs: Any
    ) -> Any:
        """Calls a module. For one that is compiled, `eager` is its entry without the compiler."""
        fast = eager if compiled is None or thread.is_dry else self._without_hooks(module, compiled)
        with autograd.no_function_modes():
            call = None if type(watched.listener) is Guard else ModuleCall.of(args, kwargs)
        if call is None:
            return fast(*args, **kwargs)
        if (block := self._blocks.get(key := (module, compiled is not None))) is None:
            name = self._names.get(module, type(module).__name__)
            block = self._blocks[key] = Block(module, name, is_compiled=compiled is not None)
        compiler = (
            compiling.compiler_of(compiled) if compiled else self._compiler or compiling.compiler_around()
        )
        if compiler is None:
            return self._call(block, call, _Forwards(eager, fast))
        before, self._compiler = self._compiler, compiler
        try:
            return compiling.outside_the_graph(self._call, block, call, _Forwards(eager, fast))
        finally:
            self._compiler = before

    def _call(self, block: Block, call: ModuleCall, forwards: _Forwards) -> Any:
        outer = watched.listener
        self.host.note_global_call()
        if forwards.fast is forwards.eager and len(block.modules) > 1 and not thread.is_dry:
            if outer is None and not autograd.in_backward():
                block.compiler = block.compiler or self._compiler
            if block.compiler:
                compiled = self._without_hooks(block.module, block.compiler(forwards.eager))
                forwards = forwards._replace(fast=compiled)
        with traced_by(None):
            output, way = self._run(block, call, forwards)
            if isinstance(outer, Observer):
                outer.check_operands(call.tensors)
                outer.know(call.made)
                if isinstance(way, Verified):
                    outer.has_dropout |= way.has_dropout
                    if way.reads_length:
                        outer.note_length_read()
                    outer.note_split(call.tensors if way.splits_plain_rows else ())
                    outer.deciding |= way.deciding
                elif (
                    way and call.rows.length > 1
                ):  # One row among several has been selected, as for an expert.
                    outer.object(f"{block.name} runs {way.value}")
        return output

    def _run(
        self, block: Block, call: ModuleCall, forwards: _Forwards
    ) -> tuple[Any, Verified | Fallback | None]:
        """The output, and how the call was run. That is None for a stock layer on local rows."""
        if block.module in self.local_norms and takes_statistics(block.module):
            return call.row_wise(forwards.eager), Fallback.GLOBAL
        if call.rows.length == 1:  # One row shows nothing, and cannot be shared.
            return call.on_whole(forwards.fast, None), Fallback.GATHERED
        if autograd.caches_operators():
            return call.as_given(forwards.eager), Fallback.GLOBAL
        if block.is_row_wise(call, forwards.fast):
            if not block.has_run:  # Ranks that call different layers are named.
                self.agree(block)
                block.has_run = True
            return call.row_wise(forwards.fast), None
        way = block.ways.get(signature := block.signature(call))
        if way is Fallback.GATHERED:
            return call.on_whole(forwards.fast, block.name), way
        if way is Fallback.GLOBAL or (way is None and autograd.in_backward()):
            return call.as_given(forwards.eager), Fallback.GLOBAL

        stored: list[Made] = []
        if way is not None:
            call.split_plain_rows(way.splits_plain_rows)
            if autograd.in_backward():  # A checkpoint repeats a call that has passed.
                with self._dropout_stream(call, way):  # Without a guard, a graph would be compiled anew.
                    return call.join(call.on_rows(forwards.fast, Guard()), way.layouts), way
            if passed := self._guarded(block, call, forwards.fast, way, stored):
                return call.join(passed, way.layouts), way
        with contextlib.nullcontext() if way else large_blocks_outside_the_heap():
            output, found = _Verification(self, block, call, forwards, way).run()
        block.ways[signature] = found
        if way is not None and isinstance(found, Fallback):
            _check_none_left(block, lambda: any(autograd.python_references(ref) for ref, _ in stored))
            self._forget_paths()  # Another block may take a graph that has just been compiled for this one.
        return output, found

    def _guarded(
        self, block: Block, call: ModuleCall, forward: Forward, verified: Verified, stored: list[Made]
    ) -> Result | None:
        """See [Note: guarding]. If the run is undone, `stored` gets its tensors that are still around."""
        if not (known := verified.paths_for(call.rows.length)):
            return None
        snapshot = Snapshot(block.modules, verified.mutables, self.device)
        graphs, guard = compiling.count_graphs(), Guard(verified.sites)
        result, path, shapes = self.attempt(call, forward, verified, guard, snapshot)
        paths, all_shapes = self.agree(block, path if compiling.count_graphs() == graphs else None, shapes)
        if frozenset(paths) in known and len(set(all_shapes)) == 1:
            return result
        call.undo(result)
        snapshot.restore()
        stored += [(ref, site) for ref, site in guard.stored([]) if site not in verified.storing_sites]
        _check_none_left(block, lambda: call.has_written_arguments)
        return None

    def attempt(
        self, call: ModuleCall, forward: Forward, verified: Verified, guard: Guard, snapshot: Snapshot
    ) -> _Attempt:
        with self._dropout_stream(call, verified):
            result = _unless_it_fails(lambda: call.on_rows(forward, guard))
        if result is None or guard.was_stopped or call.has_written_arguments:
            return _Attempt(result)
        if (specs := call.specs_of(result, verified.layouts)) is None:
            return _Attempt(result)
        storing = sorted({site for _, site in guard.stored(result.tensors)})
        shapes = [
            (spec, each.requires_grad, spec.shard_shape(each.shape, 0) if spec else each.shape)
            for each, spec in zip(result.new.values(), specs.values(), strict=True)
        ]
        decisions = [each for each in guard.branches if each[0] in verified.deciding]
        path = _digest(
            sorted(guard.sites), sorted(set(guard.branches)), decisions, storing, snapshot.changes()
        )
        return _Attempt(result, path, _digest(shapes))

    def agree(self, block: Block, *notes: Any) -> list[tuple[Any, ...]]:
        """For each of `notes`, every rank's."""
        with in_step():
            everyones = self.host.exchange([block.name, *notes])
            for rank, theirs in enumerate(everyones):
                if not isinstance(theirs, list) or (theirs[:1], len(theirs)) != (
                    [block.name],
                    1 + len(notes),
                ):
                    raise CollectiveMismatch(f"This rank has run {block.name}, and rank {rank} has not.")
        return list(zip(*everyones, strict=True))[1:]

    @contextlib.contextmanager
    def _dropout_stream(self, call: ModuleCall, verified: Verified) -> Iterator[None]:
        """See [Note: dropout]."""
        if not verified.has_dropout or thread.is_dry:
            yield
            return
        drawn = int(torch.randint(1 << 62, (), generator=rng.cpu_generator(), device="cpu"))
        seed = rng.seed_from(f"{self._seed()} {drawn} {call.group.part}")
        with rng.fork(rng.torch_generators(self.device), seed):
            yield

    def forget(self) -> None:
        self._blocks.clear()

    def _forget_paths(self) -> None:
        for block in self._blocks.values() if self._compiler else ():
            for way in block.ways.values():
                if isinstance(way, Verified):
                    way.paths = {length: set() for length in way.paths}


def _digest(*values: Any) -> int:
    return zlib.crc32(repr(values).encode())


def _unless_it_fails(run: Callable[[], Result]) -> Result | None:
    """If the module itself is at fault, it raises again on global tensors."""
    try:
        return run()
    except ShardwiseError:
        raise
    except Exception as error:
        _log.debug("a run on local rows has failed: %s", repr(error))  # Its frames hold tensors.
        return None


def _check_none_left(block: Block, is_left: Callable[[], bool]) -> None:
    if is_left():
        gc.collect()  # Only a cycle may be keeping it.
    if is_left():
        raise UsageError(
            f"{block.name} must run again on the whole batch, but has already stored a tensor outside the "
            "model, or written to an argument or a parameter. Return that tensor, or keep it in an "
            f"attribute, and write outside the module. {PER_RANK_REMEDY}"
        )


# --- Verifying a module ---


class _Trace(NamedTuple):
    """What a run has given, for comparing with another."""

    tensors: dict[Path, Tensor]
    stored: list[Tensor]
    facts: Any
    """Its plain values: those in its result, and the modules' attributes."""
    numbers: set[tuple[int, str]]


class _Verification:
    """See [Note: verifying]. Every rank takes the same steps, since they agree on each finding."""

    def __init__(
        self,
        blocks: LocalBlocks,
        block: Block,
        call: ModuleCall,
        forwards: _Forwards,
        earlier: Verified | None,
    ) -> None:
        self._blocks, self._block, self._call = blocks, block, call
        self._forwards, self._earlier = forwards, earlier
        self._snapshot = FullSnapshot(block.modules, call.values, blocks.device)
        self._needs_memory = self._reads_length = False

    def run(self) -> tuple[Any, Verified | Fallback]:
        """The call's output, and how such calls are to be run."""
        has_plain_rows = any(dim is not None for dim in self._call.plain_row_dims)
        for splits in (False, True)[: 1 + has_plain_rows]:
            self._call.split_plain_rows(splits)
            observer, result = self._observe()
            obstacle, may_retry = observer.obstacle, has_plain_rows and not splits
            if not obstacle and observer.has_cut and not observer.needs_values:
                obstacle = "a plain tensor in it has an entry for each row"
            if result and obstacle and (observer.obstacle or not may_retry):
                return self._found(self._call.keep(result), Fallback.GLOBAL, obstacle)
            if obstacle:
                self._undo(result)
            elif found := self._compare(observer, result, splits):
                return self._found(*found, "")
            if observer.obstacle:
                break
        obstacle = obstacle or "its results on local rows are not the same"
        if self._needs_memory:
            output = self._call.on_whole(self._forwards.fast, self._block.name)
            return self._found(output, Fallback.GATHERED, obstacle)
        return self._found(self._call.as_given(self._forwards.eager), Fallback.GLOBAL, obstacle)

    def _found(self, output: Any, way: Verified | Fallback, obstacle: str) -> tuple[Any, Verified | Fallback]:
        how = f"{way.value}, since {obstacle}" if isinstance(way, Fallback) else "on local rows"
        _log.debug("%s runs %s", self._block.name, how)
        return output, way

    def _undo(self, result: Result | None) -> None:
        self._call.undo(result)
        self._snapshot.restore()

    def _observe(self) -> tuple[Observer, Result | None]:
        """Runs on global tensors. There is no result if it was stopped, or came to a kernel."""
        call, block = self._call, self._block
        observer = Observer(self._blocks.host.is_parameter, can_test_values=call.has_real_rows)
        if block.has_hooks or self._snapshot.has_iterator:
            observer.object("it has hooks or an iterator")
        if call.has_list_of_rows:
            observer.object("a list among its arguments has an entry for each row")
        versions, result = list(map(autograd.version, call.tensors)), None
        try:
            result = call.on_global(self._forwards.eager, observer)
        except Stopped:
            pass
        except Exception as error:
            if not _is_from_kernel(error):
                raise
            self._needs_memory = observer.needs_values = True
        if result is None or observer.was_stopped:
            observer.object(self._snapshot.lasting_change)
            self._undo(result)
            result = None
            _check_none_left(
                block,
                lambda: (
                    observer.has_written
                    or versions != list(map(autograd.version, call.tensors))
                    or observer.stores_rows([])
                ),
            )
        else:
            observer.object(self._obstacle_in(observer, result))
        flags: Any = observer.needs_values, observer.has_cut, observer.has_dropout, observer.reads_length
        obstacles, *flags = self._blocks.agree(block, observer.obstacle, *flags)
        observer.obstacle = max(obstacles)
        observer.needs_values, observer.has_cut, observer.has_dropout, self._reads_length = map(any, flags)
        return observer, result

    def _obstacle_in(self, observer: Observer, result: Result) -> str:
        if self._snapshot.generators.moved() and (
            not observer.has_dropout or thread.is_dry or self._blocks.has_global_dropout
        ):
            return "it draws random numbers"
        if self._earlier and len(self._earlier.paths_for(self._call.rows.length)) >= _MOST_PATHS:
            return "it takes many paths"
        if observer.has_custom_backward:
            return "it has a backward pass of its own"
        if observer.needs_values:
            return self._snapshot.lasting_change if self._call.has_real_rows else "it needs all the rows"
        if any(isinstance(each, BatchTensor) and not shard_spec(each) for each in result.new.values()):
            return "a result is not split by rows"
        return self._snapshot.lasting_change

    def _trace(self, result: Result, tensors: dict[Path, Tensor], numbers: set[tuple[int, str]]) -> _Trace:
        return _Trace(tensors, [], (repr(result.scalars), self._snapshot.numbers()), numbers)

    def _compare(
        self, observer: Observer, result: Result | None, splits: bool
    ) -> tuple[Any, Verified] | None:
        """The output on local rows and how to get it, if that is right."""
        needs_values = observer.needs_values
        if result and observer.has_dropout and not thread.is_dry:
            self._undo(result)
            with traced_by(None, dry=True):
                observer, result = self._observe()
            if observer.obstacle or observer.needs_values > needs_values:
                self._undo(result)
                return None
        if not needs_values:
            return self._by_rules(observer, result, splits)
        pieces = {
            path: self._call.piece_of(each)
            for path, each in (result.new if result else {}).items()
            if shard_spec(each)
        }
        self._undo(result)
        return self._by_values(pieces, splits)

    def _by_rules(
        self, observer: Observer, result: Result | None, splits: bool
    ) -> tuple[Any, Verified] | None:
        """Compares the run on global tensors with one on local rows."""
        call = self._call
        assert result is not None
        layouts: Layouts = {
            path: RowDim.of(each, spec.dim) if (spec := shard_spec(each)) else None
            for path, each in result.new.items()
        }
        pieces = {path: call.piece_of(each) for path, each in result.new.items()}
        expected = self._trace(result, pieces, observer.numbers)
        self._undo(result)
        verified = Verified(splits, layouts, observer.has_dropout, self._snapshot.mutables, observer.deciding)

        def is_right(trace: _Trace | None) -> bool:
            if trace is None or not call.has_own_rows:
                return trace is not None
            places = {place for place, _ in trace.numbers}
            return (
                _is_same(trace, expected)
                and {each for each in expected.numbers if each[0] in places} <= trace.numbers
            )

        if not verified.has_dropout and self._forwards.fast is self._forwards.eager:
            return self._accept(verified, is_right)
        (everyones,) = self._blocks.agree(self._block, is_right(self._dry_run(Guard())))
        return self._accept(verified) if all(everyones) else None

    def _by_values(self, pieces: dict[Path, Tensor], splits: bool) -> tuple[Any, Verified] | None:
        """See [Note: verifying by values]. `pieces` are these rows of the run on global tensors."""
        guard, layouts = Guard(), Layouts()
        own_rows = self._dry_run(guard)
        is_right = self._needs_memory or not guard.has_custom_backward
        for path, tensor in own_rows.tensors.items() if own_rows and self._call.has_own_rows else ():
            if path in pieces and pieces[path].shape == tensor.shape:
                is_right &= _are_close([tensor], [pieces[path]])
        for beside in Neighbours:  # Every rank makes each run, since a rank without rows needs the others.
            alone = own_rows
            if beside is Neighbours.GREATER_INTEGERS:
                if not self._call.has_integer_rows:
                    continue
                alone = self._dry_run(Guard(), halved)
            together = self._dry_run(Guard(), beside.around)
            if alone is None and own_rows is not None:  # The module has refused those integers.
                continue
            if alone is None or together is None or together.tensors.keys() != alone.tensors.keys():
                is_right = False
                continue
            for path, tensor in together.tensors.items():
                own = alone.tensors[path].shape[: tensor.ndim]
                dim = next(
                    (dim for dim, size in enumerate(own) if size and tensor.shape[dim] == 2 * size), None
                )
                layouts[path] = None if dim is None else RowDim.of(tensor, dim)
                if dim is not None:
                    together.tensors[path] = tensor.chunk(2, dim)[beside is Neighbours.NAN_BEFORE]
            is_right &= _is_same(alone, together) and _are_close(alone.stored, together.stored)
        everyones, dropouts = self._blocks.agree(self._block, is_right, guard.has_dropout)
        if not all(everyones) or (any(dropouts) and self._blocks.has_global_dropout):
            return None
        return self._accept(Verified(splits, layouts, any(dropouts), self._snapshot.mutables, set()))

    def _dry_run(self, guard: Guard, change: RowChange | None = None) -> _Trace | None:
        """Runs on local rows, without dropout, and undoes it. None if it fails, draws or writes."""
        with traced_by(None, dry=True):
            result = _unless_it_fails(lambda: self._call.on_rows(self._forwards.eager, guard, change))
        trace = None
        is_clean = not (
            guard.was_stopped or self._call.has_written_arguments or self._snapshot.lasting_change
        )
        if result and is_clean and not self._snapshot.generators.moved():
            trace = self._trace(
                result, {path: each.detach() for path, each in result.new.items()}, guard.numbers
            )
        self._call.undo(result)  # Its graph goes too, and with it whatever only that has stored.
        if trace:
            trace.stored.extend(
                tensor.detach() for ref, _ in guard.stored([]) if (tensor := ref()) is not None
            )
        self._snapshot.restore()
        return trace

    def _accept(
        self, verified: Verified, is_right: Callable[[_Trace], bool] = lambda _: True
    ) -> tuple[Any, Verified] | None:
        """Makes the run that counts, and notes its path."""
        call, guard = self._call, Guard()
        result, path, shapes = self._blocks.attempt(
            call, self._forwards.fast, verified, guard, self._snapshot
        )
        is_fine = (
            result is not None
            and path is not None
            and guard.has_dropout <= verified.has_dropout
            and is_right(self._trace(result, result.new, guard.numbers))
        )
        everyones, paths, all_shapes = self._blocks.agree(self._block, is_fine, path, shapes)
        if result is None or not all(everyones) or len(set(all_shapes)) > 1:
            self._undo(result)
            return None
        verified.sites = guard.sites
        verified.storing_sites = {site for _, site in guard.stored(result.tensors)}
        output, length = call.join(result, verified.layouts), call.rows.length
        # A result with an entry for several rows is right only while no such group spans two ranks.
        has_groups = any(spec.length % length for spec in map(shard_spec, call.made) if spec)
        verified.paths = {length if self._reads_length or has_groups else None: {frozenset(paths)}}
        verified.mutables = verified.mutables._replace(objects=[])  # They must not be kept alive.
        verified.add(self._earlier)
        return output, verified


def _is_from_kernel(error: Exception) -> bool:
    return isinstance(error, NoMemory) or is_about_data_pointer(error) or compiling.is_refusal(error)


def _is_same(trace: _Trace, other: _Trace) -> bool:
    is_alike = trace.facts == other.facts and list(trace.tensors) == list(other.tensors)
    return is_alike and _are_close(list(trace.tensors.values()), list(other.tensors.values()))


@torch.no_grad()
def _are_close(tensors: list[Tensor], others: list[Tensor]) -> bool:
    """To the rounding of a kernel that is given another number of rows."""

    def is_close(tensor: Tensor, other: Tensor) -> bool:
        if (tensor.shape, tensor.dtype, tensor.layout) != (other.shape, other.dtype, torch.strided):
            return False
        if torch.equal(tensor, other) or not tensor.is_floating_point():
            return torch.equal(tensor, other)
        if not torch.equal(tensor.isfinite(), other.isfinite()):
            return False
        tensor, other = (each.nan_to_num(0, 0, 0) for each in (tensor, other))
        error, size = (
            torch.linalg.vector_norm(each, dtype=torch.float64) for each in (tensor - other, other)
        )
        return bool(error <= _epsilon(tensor) ** 0.6 * size)

    return len(tensors) == len(others) and all(map(is_close, tensors, others))


def _epsilon(tensor: Tensor) -> float:
    """Of the least precise type that may have gone into it. A GPU may multiply in TF32, as fine as fp16."""
    dtypes = [tensor.dtype, *([torch.float16] if tensor.is_cuda else [])]
    if torch.is_autocast_enabled(tensor.device.type):
        dtypes.append(torch.get_autocast_dtype(tensor.device.type))
    return max(torch.finfo(dtype).eps for dtype in dtypes)

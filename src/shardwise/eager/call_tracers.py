"""Traces the torch calls that a module makes, to tell whether it may run on local rows.

An `Observer` traces a run on global tensors, in which the sharding rules show every operator that crosses
rows. A `Guard` traces a run on local rows, and stops it at a call site that has not been verified.
"""

import contextlib
import functools
import sys
import threading
import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise._torch import autograd
from shardwise._torch.compiling import never_entered
from shardwise._torch.operators import is_custom, name_set
from shardwise._torch.tree import leaves
from shardwise.eager.row_positions import RowCount, RowPositions
from shardwise.engine.batch_group import Crossing, watched
from shardwise.engine.batch_tensor import BatchTensor, is_whole
from shardwise.layout import ShardSpec

Function = Callable[..., Any]
Made = tuple["weakref.ref[Tensor]", int]
"""A tensor, and the call site that made it."""


class Stopped(Exception):
    """A run was given up before its end, to be made in another way."""


# --- Call sites ---


_METADATA = name_set("""
    dim ndim dtype device stride is_contiguous is_floating_point is_complex requires_grad is_nested is_cuda
    is_cpu is_meta is_sparse layout _version
""")
_READS_SIZES = name_set("shape size numel nelement __len__")
_TAKES_SIZES = name_set("""
    view reshape expand repeat unflatten narrow split pad arange zeros ones empty full eye new_zeros new_ones
    new_empty new_full broadcast_to as_strided interpolate __getitem__ __setitem__
""")
_MIXES_ROWS = name_set("""
    cumsum cumprod cummax cummin logcumsumexp flip roll topk kthvalue median quantile softmax log_softmax
    max min amax amin aminmax argmax argmin mode _pack_padded_sequence _pad_packed_sequence tolist numpy
""")
_SCATTERS = name_set("index_add scatter_add scatter_reduce index_put setitem getitem index_select gather")
_READS_VALUES = name_set("item tolist numpy __int__ __index__")
_SEES_GRADIENTS = name_set("register_hook retain_grad")
_USES_GRADIENTS = name_set("requires_grad_ requires_grad= grad backward")
_ARITHMETIC = name_set("add sub mul div truediv true_divide floordiv pow tensor")
_WRAPPERS = {__file__} | {
    each.__code__.co_filename
    for each in (torch.overrides.handle_torch_function, torch.einsum, torch.nn.functional.relu, Tensor.split)
}
"""The files between a module's own code and `_site`."""
_SMALL = 8


_COARSE = frozenset((int, bool, RowCount, float, tuple, list))


@functools.lru_cache(maxsize=4096)
def _describe(function: Any) -> tuple[str, int]:
    """Its name, and up to which size its integers tell sites apart. That is zero where they are sizes."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        name = str(function.__self__.__name__) + ("" if name == "__get__" else "=")
    return name, 0 if name in _TAKES_SIZES or name in _READS_SIZES else 1 if _is_arithmetic(name) else _SMALL


def _site(name: str, arguments: Iterable[Any] = (), most: int = 0) -> int:
    """Tells calls apart by where they are made, and by the numbers that may turn an interaction on.

    Those are real numbers, which may follow `len(x)`, small integers such as a dimension or a shift, and
    whether any other is zero. It runs for every call of a model, and so is written for speed.
    """
    frame: Any = sys._getframe(2)
    while (code := frame.f_code).co_filename in _WRAPPERS or code.co_name == "__torch_function__":
        frame = frame.f_back
    key: tuple[Any, ...] = id(code), frame.f_lasti, name
    if most and not _COARSE.isdisjoint(map(type, arguments)):
        key += tuple([_coarse(each, most) if type(each) in _COARSE else None for each in arguments])
    try:
        return _sites[key][0]
    except KeyError:
        if len(_sites) > _MOST_SITES:
            _sites.clear()
        site = zlib.crc32(repr((code.co_qualname, code.co_firstlineno, key[1:])).encode())
        return _sites.setdefault(key, (site, code))[0]


_sites: dict[tuple[Any, ...], tuple[int, CodeType]] = {}
"""A site is the same on every rank. Its code is kept so that no other takes its id."""
_MOST_SITES = 1 << 16


def _kernel_options() -> list[bool]:
    """What may turn on an interaction inside a kernel that is about to get a tensor's address.

    Those are the flags and numbers that the nearest `forward` was given, and its module's flags.
    """
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name != "forward":
        frame = frame.f_back
    given = [frame.f_locals.get(name) for name in frame.f_code.co_varnames[: frame.f_code.co_argcount]]
    modules = (each for each in given if isinstance(each, nn.Module))
    flags = [value for each in modules for value in vars(each).values() if type(value) is bool]
    return [bool(each) for each in given if type(each) in (bool, int, float, RowCount)] + flags


def _coarse(value: Any, most: int) -> Any:
    if type(value) in (int, bool, RowCount):
        return most if (number := int(value)) > most else -most if number < -most else number
    if type(value) in (tuple, list) and len(value) < _SMALL:
        return tuple([_coarse(each, most) for each in value if type(each) in (int, RowCount)])
    return repr(value) if type(value) is float else None


def _numbers(name: str, arguments: Iterable[Any]) -> set[tuple[int, str]]:
    """Those with which a call computes. One that follows `len(x)` is another on local rows."""
    numbers = (
        (each for each in arguments if type(each) in (int, float, RowCount)) if _is_arithmetic(name) else ()
    )
    return {(_site(name), repr(each)) for each in numbers}


@functools.cache
def _is_arithmetic(name: str) -> bool:
    """Also in place or reflected, as `__imul__` and `__rmul__` are."""
    return name.strip("_") in _ARITHMETIC or name.strip("_")[1:] in _ARITHMETIC


def _tensors(result: Any) -> Iterable[Tensor]:
    if isinstance(result, Tensor):
        return (result,)
    return [each for each in result if isinstance(each, Tensor)] if isinstance(result, tuple | list) else ()


# --- Dropout ---

_DROPOUTS = {
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d", "dropout_"), (1, "p")),
    **dict.fromkeys(("alpha_dropout", "feature_alpha_dropout"), (1, "p")),
    "scaled_dot_product_attention": (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
}
"""The place and the name of each function's probability."""
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_MAY_DROP = frozenset((*_DROPOUTS, *_RECURRENT))


def _without_dropout(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """The arguments with a probability of zero, or None if the call drops nothing anyway."""
    if name in _RECURRENT:
        at = next(at for at, each in enumerate(args) if type(each) is float)
        return ((*args[:at], 0.0, *args[at + 1 :]), kwargs) if args[at] and args[at + 1] else None
    if name not in _DROPOUTS or kwargs.get("training") is False:
        return None
    at, keyword = _DROPOUTS[name]
    if len(args) > at:
        return ((*args[:at], 0.0, *args[at + 1 :]), kwargs) if args[at] else None
    return (args, kwargs | {keyword: 0.0}) if kwargs.get(keyword) else None


# --- Tracers ---


class _Thread(threading.local):
    is_dry = False
    """Whether the run is only to be compared with another, and so has no dropout and is not compiled."""

    def __init__(self) -> None:
        self.verifications = SimpleNamespace(count=0)
        """How often this rank has verified a module. Other threads may read it through this object."""


thread = _Thread()


class Tracer:
    def __init__(self) -> None:
        self.has_dropout = self.has_custom_backward = False
        self.numbers: set[tuple[int, str]] = set()
        self._began_in_function = autograd.in_custom_function()

    def call(self, name: str, site: int, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def read_size(self, name: str, site: int, args: Any, size: Any) -> Any:
        """Returns what the module is to get for `size`."""
        raise NotImplementedError

    def crossed(self, crossing: Crossing, is_costly: bool) -> None:
        raise NotImplementedError

    def cut(self, whole: Tensor, spec: ShardSpec) -> None:
        pass

    def _note_custom_function(self) -> None:
        self.has_custom_backward |= autograd.in_custom_function() and not self._began_in_function

    def _run(self, name: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (changed := _without_dropout(name, args, kwargs)):
            return function(*args, **kwargs)
        self.has_dropout = True
        if not thread.is_dry:
            return self._drop(function, args, kwargs)
        result = function(*changed[0], **changed[1])
        is_in_place = name.endswith("_") or kwargs.get("inplace")
        # A real mask would give a new tensor.
        return result.clone() if args and result is args[0] and not is_in_place else result

    def _drop(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)


class _Mode(TorchFunctionMode):
    """It has no state, so a compiled block finds the same mode whichever tracer is on."""

    @never_entered
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs or {})
        tracer: Any = watched.listener
        name, most = _describe(func)
        if tracer is None or name in _METADATA:
            return func(*args, **kwargs) if kwargs else func(*args)
        if name in _READS_SIZES:
            return tracer.read_size(name, _site(name), args, func(*args, **kwargs or {}))
        if name == "data_ptr":
            return tracer.call(name, _site(name, _kernel_options(), 1), func, args, {})
        if kwargs:
            return tracer.call(name, _site(name, (*args, *kwargs.values()), most), func, args, kwargs)
        return tracer.call(name, _site(name, args, most), func, args, {})


@contextlib.contextmanager
def traced_by(tracer: Tracer | None, *, dry: bool = False) -> Iterator[None]:
    """Hands the calls to `tracer` alone, or with None to nobody."""
    before = watched.listener, thread.is_dry
    needs_mode = tracer and not any(type(each) is _Mode for each in autograd.function_modes())
    with _Mode() if needs_mode else contextlib.nullcontext():
        watched.listener = tracer
        thread.is_dry |= dry
        try:
            yield
        finally:
            watched.listener, thread.is_dry = before


class Guard(Tracer):
    """For a run on local rows. Without `known`, it lets any call site pass."""

    def __init__(self, known: Container[int] | None = None) -> None:
        super().__init__()
        self.sites: set[int] = set()
        self.branches: list[tuple[int, bool]] = []
        """Each time that Python has read a tensor's truth, where, and what that was."""
        self.was_stopped = False
        """Stays set even if the module catches the exception."""
        self._known = known
        self._made: dict[int, Made] = {}

    def call(self, name: str, site: int, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        site += self._count_foreign(args)
        if self._known is None:
            self.numbers |= _numbers(name, (*args, *kwargs.values()))
            self._note_custom_function()
            self.has_custom_backward |= is_custom(function)
        elif site not in self._known:
            self._stop()
        self.sites.add(site)
        result = self._run(name, function, args, kwargs) if name in _MAY_DROP else function(*args, **kwargs)
        if type(result) is bool:
            self.branches.append((site, result))
        for tensor in (result,) if type(result) is Tensor else _tensors(result):
            if type(tensor) is BatchTensor:
                self._stop()
            if not (args and tensor is args[0]):
                self._made[id(tensor)] = weakref.ref(tensor), site
        return result

    def read_size(self, name: str, site: int, args: Any, size: Any) -> Any:
        self.pass_site(site)
        return size

    def pass_site(self, site: int) -> None:
        if self._known is not None and site not in self._known:
            self._stop()
        self.sites.add(site)

    def crossed(self, crossing: Crossing, is_costly: bool) -> None:
        self._stop()

    def know(self, inputs: Iterable[Tensor]) -> None:
        """These were made for the run."""
        self._made.update((id(each), (weakref.ref(each), 0)) for each in inputs)

    def stored(self, ours: list[Tensor]) -> list[Made]:
        """The tensors of the run to which Python refers, other than from the list `ours`."""
        return _still_referred_to(list(self._made.values()), ours, {})

    def _count_foreign(self, operands: Iterable[Any]) -> int:
        """Those with a graph that the run has not made. An attribute may get one at any step."""
        count = 0
        for each in operands:
            if (kind := type(each)) is Tensor:
                if (made := self._made.get(id(each))) is None or made[0]() is not each:
                    count += each.grad_fn is not None
            elif kind is list or kind is tuple:
                count += self._count_foreign(each)
        return count

    def _stop(self) -> None:
        self.was_stopped = True
        raise Stopped


class Observer(Tracer):
    """For a run on global tensors."""

    def __init__(self, is_parameter: Callable[[Tensor], bool], *, can_test_values: bool) -> None:
        super().__init__()
        self.obstacle = ""
        """Why the module must run on global tensors, if the run has shown a reason."""
        self.needs_values = False
        """Whether an operator needed all the rows. Routing does so too, though it keeps each row's result
        to itself, so only the results' values can tell."""
        self.has_cut = False
        """Whether a plain tensor whose rows may differ was taken to have an entry for each row."""
        self.calls_kernel = self.has_child_with_kernel = False
        """A kernel is code that no tracer sees inside, and for which there is no rule."""
        self.reads_rows = False
        """Whether Python may have learnt anything from the rows' values, as it can only by a collective."""
        self.deciding: set[int] = set()
        """The sites at which Python branches on a count over all the rows."""
        self.was_stopped = self.has_written = False
        self._is_parameter, self._can_test_values = is_parameter, can_test_values
        self._known: dict[int, weakref.ref[Tensor]] = {}  # A WeakValueDictionary would swallow a Ctrl-C.
        self._counts: dict[int, Tensor] = {}
        """Scalars counted over all the rows, which are harmless while they only choose a branch."""
        self._has_counted = self._reads_values = False
        self._name, self._is_custom_operator = "", False
        self._positions, self._has_unlike_rows = RowPositions(()), False
        self._references: dict[int, int] = {}

    def begin(self, arguments: list[Tensor]) -> None:
        self.know(arguments)
        self._positions = RowPositions(arguments)
        refs = list(map(weakref.ref, arguments))
        self._references = {id(ref()): autograd.python_references(ref) for ref in refs}

    def know(self, tensors: Iterable[Tensor]) -> None:
        """These are the run's own: its arguments, or results."""
        self._known.update((id(each), weakref.ref(each)) for each in tensors)

    def object(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def call(self, name: str, site: int, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = [each for each in leaves([args, kwargs]) if isinstance(each, Tensor)]
        self._has_counted = any(id(each) in self._counts for each in operands)
        self._check(name, operands, kwargs)
        if self._positions.are_used_by(name.strip("_"), args, kwargs):
            self.object("it picks rows by their positions")
        self.numbers |= _numbers(name, (*args, *kwargs.values()))
        self.needs_values |= self._has_counted and not _only_decides(name, operands)
        self._name, self._has_unlike_rows = name, any(map(self._positions.may_differ, operands))
        self._is_custom_operator = is_custom(function)
        result = self._run(name, function, args, kwargs)
        self._positions.follow(name.strip("_"), args, operands, _tensors(result))
        self._reads_values |= name in _READS_VALUES
        if name == "__getitem__" and not self._reads_values and _truncates(*args):
            self.object("it keeps only some of the rows that it selects")
        self.know(_tensors(result))
        if self._has_counted and type(result) is bool:
            self.deciding.add(site)
        if self._has_counted:
            self._counts.update((id(each), each) for each in _tensors(result))
            self.needs_values |= any(each.ndim for each in _tensors(result))
        self._has_counted = False
        return result

    def read_size(self, name: str, site: int, args: Any, size: Any) -> Any:
        return self._positions.followed_size(name, args, size) if isinstance(args[0], BatchTensor) else size

    @property
    def reads_length(self) -> bool:
        """Whether Python may have branched on the number of rows."""
        return self._positions.decisions.is_set()

    def note_length_read(self) -> None:
        self._positions.decisions.set()

    def note_split(self, tensors: Iterable[Tensor]) -> None:
        """A local block has taken its own rows of those that are plain."""
        self.has_cut |= any(map(self._positions.may_differ, tensors))

    def crossed(self, crossing: Crossing, is_costly: bool) -> None:
        self.reads_rows = True
        if crossing is Crossing.WRITE:
            self._note_write()
        elif self._name.strip("_") in _SCATTERS:  # They sum each rank's terms, but most of those are zero.
            crossing = Crossing.GATHER
        if crossing is Crossing.SUM or self._name in _MIXES_ROWS:
            self.object(f"{self._name or 'it'} mixes the rows")
        self._has_counted |= crossing is Crossing.COUNT
        self.needs_values |= crossing is Crossing.GATHER or is_costly
        self.calls_kernel |= crossing is Crossing.GATHER and self._is_custom_operator
        if is_costly and self._can_test_values and not self.obstacle:
            self.was_stopped = True
            raise Stopped

    def _note_write(self) -> None:
        self.has_written = True
        self.object("it writes to a parameter")

    def _drop(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        """A mask is a plain tensor whose rows differ, but any other mask would do as well."""
        if not any(isinstance(each, BatchTensor) for each in leaves([args, kwargs])):
            self.object("it has dropout on a tensor without rows")
        has_cut, result = self.has_cut, function(*args, **kwargs)
        self.has_cut = has_cut
        return result

    def cut(self, whole: Tensor, spec: ShardSpec) -> None:
        if whole.stride(spec.dim):
            first = whole.narrow(spec.dim, 0, 1).expand_as(whole)
            self.has_cut |= self._has_unlike_rows or whole.requires_grad or not torch.equal(whole, first)

    def stores_rows(self, ours: list[Tensor]) -> bool:
        """Whether Python refers to a global tensor of the run, other than from the list `ours`."""
        if any(id(each) in self._counts for each in ours):
            self.object("it returns a count over the rows")
        made = [(ref, 0) for ref in self._known.values() if isinstance(ref(), BatchTensor)]
        self._counts.clear()
        return bool(_still_referred_to(made, ours, self._references))

    def check_operands(self, operands: Iterable[Tensor]) -> None:
        for each in operands:
            if (ref := self._known.get(id(each))) and ref() is each:
                self.needs_values |= id(each) in self._counts and not self._has_counted
            elif isinstance(each, BatchTensor) or (each.requires_grad and not self._is_parameter(each)):
                self.object("it uses a tensor that is neither an argument nor a parameter")

    def _check(self, name: str, operands: list[Tensor], kwargs: dict[str, Any]) -> None:
        self.check_operands(operands)
        if kwargs.get("generator") is not None:
            self.object("it draws random numbers")
        self._note_custom_function()
        if name in ("data", "data=") and type(operands[0]) is nn.Parameter:
            self.object("it may write to a parameter's .data, which leaves no trace")
        has_rows = any(isinstance(each, BatchTensor) for each in operands)
        if name in _SEES_GRADIENTS or (name in _USES_GRADIENTS and has_rows):
            self.object("it reads or changes gradients")


def _truncates(tensor: Tensor, index: Any) -> bool:
    """As in `chosen[:capacity]`. A bound that was not read from the rows may begin to bite at any step."""
    first = index[0] if isinstance(index, tuple) and index else index
    is_selection = isinstance(tensor, BatchTensor) and is_whole(tensor) and not tensor.is_floating_point()
    return is_selection and isinstance(first, slice) and isinstance(first.stop, int) and first.stop > 0


def _only_decides(name: str, operands: list[Tensor]) -> bool:
    """As in `if mask.all()`, or `if mask.sum() == mask.numel()`. A guard notes the branch on each rank."""
    is_comparison = name.strip("_") in ("eq", "ne") and len(operands) == 1
    return is_comparison or all(each.dtype == torch.bool and not each.ndim for each in operands)


def _still_referred_to(made: list[Made], ours: list[Tensor], before: dict[int, int]) -> list[Made]:
    """Autograd keeps a saved tensor alive too, so it is not enough that a weak reference still holds."""
    allowed = dict(before)
    for key in map(id, ours):
        allowed[key] = allowed.get(key, 0) + 1
    return [(ref, site) for ref, site in made if autograd.python_references(ref) > allowed.get(id(ref()), 0)]

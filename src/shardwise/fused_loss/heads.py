"""Finds a model's head as it runs, follows its logits to a cross-entropy, and fuses the two.

[Note: following logits] A head is a product with a matrix that has a row for each class. Its result carries a
`Recipe`, which says how to compute it from the head's operands. A view of its rows, a cast, a scale or a cap
gives a tensor with another recipe, and a cross-entropy is computed from the recipe alone. Any other call
**reads** the logits, and may write to them, so from then on no loss is computed from that head's recipes.

So the logits need values only if something reads them. A graph drops what nothing uses, and the eager engine
defers them. Either way autograd records them as usual, for whatever reads them later.
"""

import functools
import inspect
import logging
import math
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardwise._torch import autograd
from shardwise._torch.compiling import never_entered
from shardwise._torch.operators import name_set
from shardwise._torch.tree import leaves
from shardwise.fused_loss.kernel import NO_GRADIENTS, HeadLoss

_log = logging.getLogger(__name__)

Function = Callable[..., Any]
RowLoss = Callable[[Tensor, Tensor], Tensor]

# --- Which products are heads ---

_FEWEST_CLASSES, _FEWEST_LOGITS = 2048, 1 << 20


def is_worth_fusing(rows: int, classes: int, width: int, dtype: torch.dtype) -> bool:
    """Fusing keeps the weight's gradient in place of the logits, so it needs more rows than that has."""
    return rows * classes >= _FEWEST_LOGITS and rows * 4 >= width * dtype.itemsize


@dataclass(frozen=True)
class HeadSizes:
    """Those of a product that is worth following."""

    classes: frozenset[int]
    any_rows: bool

    @classmethod
    def of(cls, model: nn.Module, fuse_loss: bool | None) -> "HeadSizes | None":
        """A head has an embedding's words, or outputs that no other layer has. No layer takes those."""
        layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
        others = (each for each in model.modules() if not isinstance(each, nn.Linear | nn.Embedding))
        matrices = {id(each): each for other in others for each in other.parameters(False) if each.ndim == 2}
        outputs = Counter(
            [*(each.out_features for each in layers), *(max(each.shape) for each in matrices.values())]
        )
        sizes = {each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)}
        sizes |= {size for size, count in outputs.items() if count == 1}
        sizes -= {each.in_features for each in layers}
        classes = frozenset(size for size in sizes if fuse_loss or size >= _FEWEST_CLASSES)
        return cls(classes, bool(fuse_loss)) if classes and fuse_loss is not False else None

    def is_in(self, module: nn.Module) -> bool:
        """Whether it has a layer that may be a head, which would not be fused if recomputed or compiled."""
        return any(
            isinstance(each, nn.Linear) and each.out_features in self.classes for each in module.modules()
        )

    def suit(self, rows: int, weight: Tensor, dtype: torch.dtype) -> bool:
        classes, width = weight.shape
        is_wanted = self.any_rows or is_worth_fusing(rows, classes, width, dtype)
        return classes in self.classes and classes != width and rows > 0 and is_wanted


class Product(NamedTuple):
    hidden: Tensor
    weight: Tensor  # [classes, width]
    bias: Tensor | None

    def dtype_of(self, operand: Tensor) -> torch.dtype:
        """As autocast would make it."""
        device = self.hidden.device.type
        is_cast = torch.is_autocast_enabled(device) and operand.dtype != torch.float64
        return torch.get_autocast_dtype(device) if is_cast else operand.dtype

    @property
    def is_usual(self) -> bool:
        """Torch refuses any other, or broadcasts."""
        hidden, weight, bias = self
        operands = [each for each in self if each is not None]
        kinds = {(self.dtype_of(each), each.device) for each in operands}
        is_dense = all(each.layout is torch.strided and not each.is_nested for each in operands)
        if not (is_dense and len(kinds) == 1 and all(each.is_floating_point() for each in operands)):
            return False
        has_shapes = hidden.ndim > 1 and hidden.shape[-1] == weight.shape[1]
        return has_shapes and (bias is None or bias.shape == weight.shape[:1])

    def copy(self) -> "Product":
        """The logits may be wanted after the script has changed any of these."""

        def copy(each: Tensor | None) -> Any:
            if each is None:
                return None
            return each.clone() if (dtype := self.dtype_of(each)) == each.dtype else each.to(dtype)

        return Product(*map(copy, self))


_MATRIX_PRODUCTS: tuple[Function, ...] = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)
_CLASS_DIMS: dict[Function, int] = {functional.linear: 0, **dict.fromkeys(_MATRIX_PRODUCTS, 1)}


def can_fuse_here() -> bool:
    """Not where torch runs the code again without us, or differentiates it in another way."""
    is_in_function = autograd.in_custom_function() and not torch.is_inference_mode_enabled()
    is_repeated = autograd.in_checkpoint() or autograd.in_backward()
    return not (is_in_function or is_repeated or autograd.in_transform() or autograd.in_forward_mode())


class HeadFinder(TorchFunctionMode):
    """Each engine has a subclass."""

    def __init__(self, sizes: HeadSizes) -> None:
        super().__init__()
        self.sizes = sizes

    def begin(self, product: Product, compute: Callable[[], Tensor]) -> Tensor | None:
        """The logits, if the engine follows this product."""
        raise NotImplementedError

    @never_entered
    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or func not in _CLASS_DIMS:
            return func(*args, **kwargs)
        product = self._product(func, args, kwargs)
        logits = product and self.begin(product, lambda: func(*args, **kwargs))
        return func(*args, **kwargs) if logits is None else logits

    def _product(self, func: Function, args: Any, kwargs: dict[str, Any]) -> Product | None:
        if (
            len(args) < 2
            or not all(isinstance(each, Tensor) for each in args[:2])
            or kwargs.keys() - {"bias"}
        ):
            return None
        hidden, matrix, dim = args[0], args[1], _CLASS_DIMS[func]
        if matrix.is_nested or matrix.ndim != 2 or type(size := matrix.shape[dim]) is not int:
            return None
        if size not in self.sizes.classes or not can_fuse_here():
            return None
        product = Product(hidden, matrix.T if dim else matrix, args[2] if args[2:] else kwargs.get("bias"))
        return product if product.is_usual else None


# --- Following the logits ---


class Recipe(NamedTuple):
    head: "Head"
    product: Product
    """Its `hidden` has the logits' shape, but for the width in place of the classes."""
    dim: int
    """That of the classes."""
    scale: float = 1.0
    cap: float | None = None
    is_normalised: bool = False
    """Whether it has been through `log_softmax`."""

    def with_hidden(self, hidden: Tensor, dim: int) -> "Recipe":
        return self.with_operands(hidden=hidden)._replace(dim=dim)

    def with_operands(self, **operands: Any) -> "Recipe":
        return self._replace(product=self.product._replace(**operands))


def recipe_of(value: Any) -> Recipe | None:
    return vars(value).get("_recipe") if isinstance(value, Tensor) else None


def is_unread(value: Any) -> bool:
    """Whether it is logits whose loss may yet be fused."""
    return (recipe := recipe_of(value)) is not None and not recipe.head.is_read


def heads_in(arguments: Any) -> "list[Head]":
    """That of each tensor that has one, whether or not it has been read."""
    found = (vars(each).get("_head") for each in leaves(arguments) if isinstance(each, Tensor))
    return [each for each in found if isinstance(each, Head)]


class Head:
    """One call of a head, and the tensors that follow from it. Each engine has a subclass."""

    def __init__(self, rows: int, weight: Tensor) -> None:
        self.is_read = self.is_watched = False
        """Whether the script has used the logits' values, and whether it may look at their gradient."""
        self._rows, self._weight_row_bytes, self._losses = rows, weight.shape[1] * weight.itemsize, 0
        self._followed: list[weakref.ref[Tensor]] = []

    def follow(self, logits: Tensor, recipe: Recipe) -> Tensor:
        vars(logits).update(_head=self, _recipe=recipe)
        self._followed.append(weakref.ref(logits))
        return logits

    def read(self) -> None:
        self.is_read = True
        while self._followed:
            if (logits := self._followed.pop()()) is not None and recipe_of(logits):
                self._outdate(logits)

    def _outdate(self, logits: Tensor) -> None:
        del vars(logits)["_recipe"]

    def count_loss(self) -> None:
        """Each fused loss keeps a gradient of the weight. A loop over the positions or the rows has many,
        which must not outgrow the logits."""
        self._losses += 1
        if self._losses > 2 and self._losses * self._weight_row_bytes > self._rows * 4:
            self.read()

    def derive(self, call: Callable[[], Tensor]) -> Tensor:
        """Makes a call that may give a recipe."""
        return call()

    def accepts(self, recipe: Recipe, *others: Tensor | None) -> bool:
        """Whether the engine can compute a loss from it, with these other operands."""
        return True

    def accepts_target(self, target: Tensor) -> bool:
        return True

    def around(self, apply: Callable[[], Tensor]) -> Tensor:
        """Applies one of our autograd functions."""
        return apply()

    def on_rows(self, loss: RowLoss, rows: Tensor, target: Tensor, *, sums: bool) -> Tensor:
        """Gives `loss` this rank's entries of `target`, and of `rows`, which has one dimension more."""
        return loss(rows, target)

    def fused(self, call: HeadLoss, *, sums: bool) -> Tensor:
        raise NotImplementedError


_READS_NOTHING = name_set("""
    shape size dim ndim ndimension numel nelement len dtype device layout stride storage_offset is_contiguous
    is_floating_point is_complex requires_grad is_leaf is_nested is_cuda is_cpu is_meta is_sparse element_size
    itemsize nbytes hash version get_device is_inference
""")
_SEES_GRADIENTS = name_set("register_hook retain_grad grad_fn")


def _name(func: Function) -> str:
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return str(func.__self__.__name__).strip("_")  # type: ignore[attr-defined]
    return name[2:-2] if name.startswith("__") else name


def call_with_logits(
    func: Function, args: Any, kwargs: dict[str, Any], heads: list[Head], reading: Function | None = None
) -> Any:
    """For a call with an argument from each of these heads. See [Note: following logits].

    `reading(func, args, kwargs)` makes a call that reads them.
    """
    if (name := _name(func)) in _READS_NOTHING or name in _SEES_GRADIENTS:
        heads[0].is_watched |= name in _SEES_GRADIENTS
        return func(*args, **kwargs)
    recipe = recipe_of(args[0]) if args and len(heads) == 1 and "out" not in kwargs else None
    if recipe and can_fuse_here():
        if func in _LOSSES and (loss := _fused_loss(recipe, func, args, kwargs)) is not None:
            return loss
        if name in _STEPS and (torch.is_grad_enabled() or not args[0].requires_grad):
            head = recipe.head
            result = head.derive(lambda: func(*args, **kwargs))
            # The call may have read them.
            recipe = recipe_of(args[0]) if isinstance(result, Tensor) else None
            derived = recipe and _STEPS[name](recipe, _Step(func, args[0], args[1:], kwargs, result))
            if derived and head.accepts(derived):
                return head.follow(result, derived)
            head.read()
            return result
    for head in heads:
        head.read()
    return reading(func, args, kwargs) if reading else func(*args, **kwargs)


class _Step(NamedTuple):
    func: Function
    logits: Tensor
    others: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Tensor

    @property
    def number(self) -> float | None:
        """Its only other argument, if that is one."""
        is_number = len(self.others) == 1 and isinstance(self.others[0], int | float) and not self.keywords
        return float(self.others[0]) if is_number and math.isfinite(self.others[0]) else None


def _cast(recipe: Recipe, step: _Step) -> Recipe | None:
    """Also a copy. The kernel has at least the precision of fp32."""
    is_exact = step.result.dtype in (step.logits.dtype, torch.promote_types(step.logits.dtype, torch.float32))
    return recipe if is_exact and step.result.device == step.logits.device else None


def _reshaped(recipe: Recipe, step: _Step) -> Recipe | None:
    hidden, shape = recipe.product.hidden, step.result.shape
    if recipe.dim != hidden.ndim - 1 or shape[-1:] != step.logits.shape[-1:] or len(shape) < 2:
        return None
    is_view = step.result.dtype == step.logits.dtype
    return (
        recipe.with_hidden(hidden.reshape(*shape[:-1], hidden.shape[-1]), len(shape) - 1) if is_view else None
    )


def _rearranged(recipe: Recipe, step: _Step) -> Recipe | None:
    """The same call is made on `hidden`. It must leave the classes whole, and there the width."""
    if any(isinstance(each, Tensor | list) for each in leaves(step.others, lambda v: type(v) is not tuple)):
        return None
    try:
        hidden = step.func(recipe.product.hidden, *step.others, **step.keywords)
    except (IndexError, RuntimeError):  # It names a class that is beyond the width.
        return None
    pairs = list(zip(step.result.shape, hidden.shape, strict=False))
    changed = [dim for dim, (size, other) in enumerate(pairs) if size != other]
    is_whole = len(changed) == 1 and pairs[changed[0]] == recipe.product.weight.shape
    return (
        recipe.with_hidden(hidden, changed[0]) if is_whole and hidden.ndim == step.result.ndim > 1 else None
    )


def _indexed(recipe: Recipe, step: _Step) -> Recipe | None:
    """As in `logits[..., :words]`, for a vocabulary that has been padded."""
    (index,), (_, weight, bias) = step.others, recipe.product
    *others, last = index if type(index) is tuple and index else (index,)
    takes_all_rows = all(each is ... or (type(each) is slice and each == slice(None)) for each in others)
    if not (takes_all_rows and type(last) is slice and recipe.dim == step.logits.ndim - 1):
        return _rearranged(recipe, step)
    if step.result.shape[-1] == len(weight):
        return _rearranged(recipe, step)
    if recipe.is_normalised or step.result.shape[-1] in (0, weight.shape[1]):
        return None
    return recipe.with_operands(weight=weight[last], bias=None if bias is None else bias[last])


def _scaled(recipe: Recipe, factor: float | None) -> Recipe | None:
    if not factor or recipe.is_normalised:
        return None
    if recipe.cap is None:
        return recipe._replace(scale=recipe.scale * factor)
    return recipe._replace(cap=recipe.cap * factor)


def _capped(recipe: Recipe, step: _Step) -> Recipe | None:
    return None if recipe.cap is not None or recipe.is_normalised else recipe._replace(cap=1.0)


def _with_bias(recipe: Recipe, step: _Step) -> Recipe | None:
    """For a bias that is added after the layer."""
    _, weight, bias = recipe.product
    if len(step.others) != 1 or step.keywords or not isinstance(added := step.others[0], Tensor):
        return None
    is_plain = (recipe.dim, recipe.scale, recipe.cap) == (step.logits.ndim - 1, 1, None)
    has_shape = added.shape[-1:] == (added.numel(),) == weight.shape[:1] and added.ndim <= step.logits.ndim
    is_exact = added.dtype in (weight.dtype, torch.promote_types(weight.dtype, torch.float32))
    if not (is_plain and has_shape and is_exact and not recipe.is_normalised):
        return None
    if not recipe.head.accepts(recipe, added):
        return None
    added = added.flatten()
    return recipe.with_operands(bias=added.clone() if bias is None else bias + added)


def _normalised(recipe: Recipe, step: _Step) -> Recipe | None:
    dim = step.others[0] if step.others else step.keywords.get("dim")
    is_over_classes = type(dim) is int and dim % step.logits.ndim == recipe.dim
    return recipe._replace(is_normalised=True) if is_over_classes and _cast(recipe, step) else None


_STEPS: dict[str, Callable[[Recipe, _Step], Recipe | None]] = {
    **dict.fromkeys(name_set("float half bfloat16 to type type_as contiguous clone"), _cast),
    **dict.fromkeys(name_set("view view_as reshape reshape_as flatten unflatten"), _reshaped),
    **dict.fromkeys(name_set("narrow select squeeze unsqueeze"), _rearranged),
    **dict.fromkeys(name_set("transpose swapaxes swapdims permute movedim moveaxis mT"), _rearranged),
    "getitem": _indexed,
    **dict.fromkeys(name_set("mul rmul"), lambda recipe, step: _scaled(recipe, step.number)),
    **dict.fromkeys(
        name_set("div truediv"), lambda recipe, step: _scaled(recipe, step.number and 1 / step.number)
    ),
    "tanh": _capped,
    "add": _with_bias,
    "log_softmax": _normalised,
}

# --- The loss ---

_LOSSES = {each: inspect.signature(each) for each in (functional.cross_entropy, functional.nll_loss)}


def _fused_loss(recipe: Recipe, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """None for arguments that are unusual, or that torch refuses."""
    bound = _LOSSES[func].bind(*args, **kwargs)
    bound.apply_defaults()
    given, (hidden, weight, bias), head = bound.arguments, recipe.product, recipe.head
    logits, target, weights, ignored = (given[name] for name in ("input", "target", "weight", "ignore_index"))
    smoothing, reduction = given.get("label_smoothing", 0.0), given["reduction"]
    is_cast = torch.is_autocast_enabled(logits.device.type) and logits.dtype != torch.float64
    dtype = torch.float32 if is_cast else logits.dtype
    if not (
        recipe.dim == 1
        and (recipe.is_normalised or func is functional.cross_entropy)
        and _is_like(target, (len(logits), *logits.shape[2:]), torch.int64, logits.device)
        and (weights is None or _is_like(weights, weight.shape[:1], dtype, logits.device))
        and given["size_average"] is given["reduce"] is None
        and reduction in ("mean", "sum", "none")
        and (type(ignored), type(smoothing)) in ((int, float), (int, int))
        and 0 <= smoothing <= 1
        and head.accepts(recipe, weights)
        and head.accepts_target(target)
    ):
        return None
    head.count_loss()
    if recipe_of(logits) is None:
        return None
    keywords = {name: given[name] for name in given.keys() - {"input", "target", "weight", "reduction"}}
    unfused, sums = _Unfused(head, functools.partial(func, **keywords), dtype), reduction != "none"
    if head.is_read:
        loss = unfused(logits, target, weights, sums=sums)
    else:
        _log.debug("fuse a head of %d classes with its loss", len(weight))
        settings = ignored, float(smoothing), recipe.scale, recipe.cap, NO_GRADIENTS
        call = HeadLoss(_classes_last(hidden), weight, bias, target, weights, None, *settings)
        loss = head.fused(call, sums=sums)
        if loss.requires_grad:
            loss = head.around(
                functools.partial(_ThroughLogits.apply, loss, logits, target, weights, unfused)
            )
    if reduction == "mean":
        counted = target != ignored
        loss = (
            loss / (counted if weights is None else weights[target * counted].to(loss.dtype) * counted).sum()
        )
    return loss.to(dtype)


def _is_like(value: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> bool:
    is_constant = isinstance(value, Tensor) and not value.requires_grad
    return is_constant and (value.shape, value.dtype, value.device) == (shape, dtype, device)


def _classes_last(logits: Tensor) -> Tensor:
    return logits.movedim(1, -1) if logits.ndim > 2 else logits


class _Unfused(NamedTuple):
    """Torch's own loss, with the collectives and the dtype of the fused one."""

    head: Head
    function: Function
    dtype: torch.dtype

    def __call__(self, logits: Tensor, target: Tensor, weights: Tensor | None, *, sums: bool) -> Tensor:
        def loss(rows: Tensor, own: Tensor) -> Tensor:
            losses = self.function(rows.to(self.dtype).movedim(-1, 1), own, weights, reduction="none")
            losses = losses.to(torch.promote_types(self.dtype, torch.float32))
            return losses.sum() if sums else losses  # type: ignore[no-any-return]

        return self.head.on_rows(loss, _classes_last(logits), target, sums=sums)


class _ThroughLogits(torch.autograd.Function):
    """Passes a fused loss on. If the script wants the logits' gradient, or a graph of the backward pass, the
    loss's gradient goes through the logits, as it would have unfused."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *arguments: Any) -> Tensor:
        *tensors, ctx.unfused = arguments
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        has_graph = torch.is_grad_enabled()
        if grad is None or not (ctx.unfused.head.is_watched or has_graph or autograd.gives_gradients_back()):
            return grad, *[None] * 4
        logits, *others = ctx.saved_tensors
        with torch.enable_grad():
            logits = logits.view_as(logits) if has_graph else logits.detach().requires_grad_()
            losses = ctx.unfused(logits, *others, sums=False)
            factors = grad.to(losses.dtype).expand_as(losses)
        return None, *torch.autograd.grad(losses, logits, factors, create_graph=has_graph), *[None] * 3

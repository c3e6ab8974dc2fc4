"""Captures a module of experts as one operator, whose shapes do not depend on the routing.

[Note: experts as one operator] The module's own `forward` sorts or loops by the router's choices, which no
graph can hold. So it is not traced. It runs when the operator does, on a copy of the module that has the
rank's pieces of the tensors. An operand names the module, so that the calls of all layers are alike.
"""

import contextlib
import functools
import hashlib
import inspect
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from shardwise._torch.autograd import version
from shardwise._torch.subclass import with_autograd
from shardwise._torch.tracing import Intercepting, tensor_tables, with_other_tensors
from shardwise._utils.wrap_forward import Forward, Override
from shardwise.errors import UsageError
from shardwise.graph.trace.rng import is_random


class Experts(nn.Module):
    """A base class for stacked experts, which `ep` and `tp` can then split. A subclass promises this:

    - `forward(tokens, chosen, weights)` takes [n, width] tokens, and for each the [n, k] numbers of its
      experts and their weights. It returns the [n, width] weighted sums of those experts' outputs.
    - It treats each token alone, drops none, draws no random numbers and changes nothing.
    - A tensor of its own whose first dimension is `num_experts` long has one entry for each expert. A rank
      runs `forward` with only some of them, numbered from 0, and with their count as `num_experts`.
    """

    num_experts: int


# --- The operators ---

_OPERANDS = "Tensor tokens, Tensor chosen, Tensor weights, Tensor module, Tensor[] tensors"
_SETTINGS = "str[] names, str[] terms, ScalarType? autocast"


class ExpertsCall(NamedTuple):
    """The arguments that both operators have."""

    tokens: Tensor
    chosen: Tensor
    weights: Tensor
    module: Tensor
    """Its number, on the CPU."""
    tensors: Sequence[Tensor]
    names: Sequence[str]
    terms: Sequence[str]
    """The dimensions of each tensor in a rule's notation: `e` for the experts, `n` for their inner width."""
    autocast: torch.dtype | None

    @property
    def inputs(self) -> list[Tensor]:
        """Those that may have gradients."""
        return [self.tokens, self.weights, *self.tensors]

    def with_inputs(self, inputs: Sequence[Tensor]) -> "ExpertsCall":
        return self._replace(tokens=inputs[0], weights=inputs[1], tensors=inputs[2:])

    def run(self) -> Tensor:
        """Calls the module, with as many experts as the tensors have."""
        module = _named.modules[int(self.module)]
        count = next(
            len(each) for each, term in zip(self.tensors, self.terms, strict=True) if term[:1] == "e"
        )
        copy: Any = with_other_tensors(module, dict(zip(self.names, self.tensors, strict=True)))
        copy.num_experts = count
        autocast = torch.autocast(self.tokens.device.type, self.autocast, bool(self.autocast), False)
        with autocast, _refusing_effects(module, copy, self.tensors):
            output = copy.forward(self.tokens, self.chosen, self.weights)
        if not isinstance(output, Tensor) or output.shape != self.tokens.shape:
            raise _broken_promise(module, "does not return one tensor of the tokens' shape")
        if isinstance(module, Experts) and len(output) and module not in _weighing:
            with autocast, torch.no_grad():
                _check_weighing(module, copy, self)
        return output.to(self.tokens.dtype).contiguous()


@torch.library.custom_op(
    "shardwise::experts",
    mutates_args=(),
    schema=f"({_OPERANDS}, {_SETTINGS}, bool keeps) -> (Tensor, Tensor)",
)
def experts(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The second result stands for the activations, which a rank's kernel `keeps` for backward."""
    call = ExpertsCall(*arguments[:-1])
    return call.run(), call.tokens.new_zeros((), dtype=torch.bool)


@torch.library.custom_op(
    "shardwise::experts_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor kept, {_OPERANDS}, {_SETTINGS}, bool[] wanted) -> Tensor[]",
)
def experts_backward(grad: Tensor, kept: Tensor, *arguments: Any) -> list[Tensor]:
    """The gradients of the `wanted` ones among the tokens, the weights and the tensors."""
    call, wanted = ExpertsCall(*arguments[:-1]), arguments[-1]
    with with_autograd():
        inputs = [each.detach().requires_grad_(flag) for each, flag in zip(call.inputs, wanted, strict=True)]
        leaves = [each for each in inputs if each.requires_grad]
        found = torch.autograd.grad(call.with_inputs(inputs).run(), leaves, grad, materialize_grads=True)
    return [each.clone(memory_format=torch.contiguous_format) for each in found]


@experts.register_fake
def _(tokens: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return tokens.new_empty(tokens.shape), tokens.new_empty((), dtype=torch.bool)


@experts_backward.register_fake
def _(grad: Tensor, kept: Tensor, *arguments: Any) -> list[Tensor]:
    pairs = zip(ExpertsCall(*arguments[:-1]).inputs, arguments[-1], strict=True)
    return [each.new_empty(each.shape) for each, is_wanted in pairs if is_wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    call = ExpertsCall(*inputs[:-1])
    ctx.save_for_backward(output[1], *call[:4], *call.tensors)
    ctx.settings, ctx.wanted = call[5:], [each.requires_grad for each in call.inputs]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    found = iter(experts_backward(grad, *saved[:5], saved[5:], *ctx.settings, ctx.wanted))
    tokens, weights, *tensors = (next(found) if each else None for each in ctx.wanted)
    return tokens, None, weights, None, tensors, *[None] * (len(ctx.settings) + 1)


experts.register_autograd(_backward, setup_context=_save)

# --- Finding the modules, and calling the operator in their place ---


class _Named(threading.local):
    def __init__(self) -> None:
        self.modules = weakref.WeakValueDictionary[int, nn.Module]()
        """By their numbers. Where two models have the same, the one whose step is the latest."""


_named = _Named()


def name_experts(modules: Mapping[str, nn.Module]) -> dict[int, nn.Module]:
    """Numbers the experts among a model's `modules`, alike on all ranks, for the operators that run next."""
    found = {_number(path): module for path, module in modules.items() if _are_experts(module)}
    _named.modules.update(found)
    return found


@contextlib.contextmanager
def as_operators(modules: Mapping[str, nn.Module]) -> Iterator[None]:
    """See [Note: experts as one operator]."""
    with contextlib.ExitStack() as stack:
        for number, module in name_experts(modules).items():
            stack.callback(Override(module, functools.partial(_call_operator, number)).remove)
        yield


@functools.lru_cache(maxsize=4096)
def _number(path: str) -> int:
    return int.from_bytes(hashlib.sha256(path.encode()).digest()[:7])


def _are_experts(module: nn.Module) -> bool:
    """Those of transformers have one interface, for which it has several kernels, and keep our promises.

    A `forward` that the script has replaced would not run on a copy.
    """
    own = vars(module)
    return (isinstance(module, Experts) or "is_concatenated" in own) and "forward" not in own


def _call_operator(number: int, module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    given = list(inspect.signature(forward).bind(*args, **kwargs).arguments.values())
    tensors = dict(_tensors_in(module))
    terms = _terms(module, tensors)
    if not (_is_routing(given) and any(term[:1] == "e" for term in terms)):
        if isinstance(module, Experts):
            raise _broken_promise(module, "has no stack of num_experts, or other arguments than those three")
        return forward(*args, **kwargs)
    if isinstance(module, Experts):
        _refuse_lists(module, dict(zip(tensors, terms, strict=True)))
    tokens, chosen, weights = given
    device = tokens.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    # The matrices are cast out here, so that they are also gathered in that type.
    operands = [
        each.to(autocast) if autocast and each.ndim == 3 and each.dtype == torch.float32 else each
        for each in tensors.values()
    ]
    keeps = torch.is_grad_enabled() and any(each.requires_grad for each in (tokens, weights, *operands))
    name = torch.tensor(number, device="cpu")
    return experts(tokens, chosen, weights, name, operands, list(tensors), terms, autocast, keeps)[0]


def _is_routing(given: Sequence[Any]) -> bool:
    if len(given) != 3 or not all(isinstance(each, Tensor) and each.ndim == 2 for each in given):
        return False
    tokens, chosen, weights = given
    return (
        not chosen.is_floating_point()
        and chosen.shape == weights.shape
        and chosen.shape[0] == tokens.shape[0]
    )


def _tensors_in(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """A parametrised one, such as a stack with an adapter, is computed in the graph."""
    children = dict(module.named_children())
    computed: Any = children.pop("parametrizations") if is_parametrized(module) else ()
    names = [
        name for table in tensor_tables(module) for name, each in table.items() if isinstance(each, Tensor)
    ]
    yield from ((prefix + name, getattr(module, name)) for name in sorted([*names, *computed]))
    for name, child in children.items():
        yield from _tensors_in(child, f"{prefix}{name}.")


def _terms(module: Any, tensors: Mapping[str, Tensor]) -> list[str]:
    inner, count = _inner_width(module, tensors), getattr(module, "num_experts", None)

    def term(name: str, tensor: Tensor) -> str:
        words = ["e" if dim == 0 and size == count else "_" for dim, size in enumerate(tensor.shape)]
        if name in inner:
            words[inner[name][0]] = inner[name][1]
        return " ".join(words) or "()"

    return list(map(term, tensors, tensors.values()))


def _inner_width(module: Any, tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, str]]:
    """Where each tensor of transformers' experts has it, if they are no more than two layers and a gate.

    It is split in blocks of 16 bytes, which grouped products need.
    """
    if not hasattr(module, "is_concatenated") or getattr(module, "has_post_expert_norm", False):
        return {}
    up = "gate_up_proj" if module.has_gate else "up_proj"
    if not {up, "down_proj"} <= tensors.keys() <= {up, f"{up}_bias", "down_proj", "down_proj_bias"}:
        return {}
    rows, columns = (2, 1) if module.is_transposed else (1, 2)
    block = math.gcd(int(tensors["down_proj"].shape[columns]), 8)
    single = f"(n {block})"
    both = (
        single if not module.has_gate else f"(2 n {block})" if module.is_concatenated else f"(n {2 * block})"
    )
    return {up: (rows, both), f"{up}_bias": (1, both), "down_proj": (columns, single)}


# --- The promises that can be checked ---

_without_draws = weakref.WeakKeyDictionary[nn.Module, set[bool]]()
"""For each module, the values of `training` under which it has been seen not to draw."""


@contextlib.contextmanager
def _refusing_effects(module: nn.Module, copy: nn.Module, tensors: Sequence[Tensor]) -> Iterator[None]:
    def run(op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if is_random(op, args, kwargs):  # type: ignore[arg-type]
            raise _broken_promise(module, "draws random numbers")
        return op(*args, **kwargs)

    def state() -> list[Any]:
        return [
            *map(id, vars(copy).values()),
            *(version(each) for each in tensors if not each.is_inference()),
        ]

    seen, before = _without_draws.setdefault(module, set()), state()
    with contextlib.nullcontext() if module.training in seen else Intercepting(run):
        yield
    seen.add(module.training)
    if state() != before:
        raise _broken_promise(module, "changes an attribute or a tensor of its own")


_weighing = weakref.WeakSet[nn.Module]()
"""The modules whose outputs have been seen to be in proportion to the weights."""


def _check_weighing(module: nn.Module, copy: nn.Module, call: ExpertsCall) -> None:
    """A token that travels is weighted once it is back, so halving its weights must halve its output."""
    tokens, chosen, weights = (each[:8] for each in (call.tokens, call.chosen, call.weights))
    whole, half = (copy.forward(tokens, chosen, weights * scale).float() for scale in (1, 0.5))
    if (2 * half - whole).norm() > 0.01 * whole.norm() + 1e-5:  # Halving rounds float16's least numbers.
        raise _broken_promise(module, "normalises the weights, or adds something that they do not scale")
    _weighing.add(module)


def _refuse_lists(module: Experts, terms: Mapping[str, str]) -> None:
    """A rank numbers its experts from 0, and would take the first rank's entries of such a list."""
    plain = {name: each for name, each in vars(module).items() if isinstance(each, list | tuple)}
    for path, child in [*module.named_modules(), *plain.items()]:
        if (
            isinstance(child, nn.ModuleList | nn.ParameterList | list | tuple)
            and len(child) == module.num_experts
            and "parametrizations" not in path.split(".")
            and not any(term[:1] == "e" for name, term in terms.items() if name.startswith(f"{path}."))
        ):
            raise UsageError(
                f"{type(module).__name__} has a list, {path}, with an entry per expert, and only stacks "
                "can be split. Stack the entries in a parameter or a buffer, or use strategy='zero3'."
            )


def _broken_promise(module: nn.Module, fault: str) -> UsageError:
    return UsageError(
        f"{type(module).__name__} {fault}, so it cannot be split as experts. Its forward must take tokens, "
        "their chosen experts and those experts' weights, and only compute the weighted sums. Do the rest "
        "in the module that calls it, or use strategy='zero3'."
    )

"""Frozen quantised weights, which every rank keeps whole, just as their library made them.

[Note: quantised weights] They are not among the `ShardedParam`s. bitsandbytes keeps a weight in a layer's
own state and on autograd's context, where no hook could reshard it, and each of torchao's classes packs its
tensors in a way of its own. So nothing is sent or saved: the ranks, and a checkpoint, compare fingerprints.
"""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._torch.autograd import own_parameters
from shardwise._torch.compiling import plain_name
from shardwise._torch.quantised import (
    has_quantised_weight,
    is_quantised,
    plain_tensors,
    scales_of,
    unsharded_parameters,
)
from shardwise._utils.wording import name_ranks
from shardwise.checkpoint.tensors import bytes_of
from shardwise.comm.communicator import Communicator, compare
from shardwise.errors import UsageError

Fingerprints = Mapping[str, list[Any]]
"""By a weight's name: the CRC-32 of its integers, and then the norm of each floating-point tensor with it."""

_ROUNDING = 1e-2
"""Double quantisation takes a mean of the scales, perhaps in bf16, which rounds by the number of threads."""


class QuantisedWeights:
    """Those of one model. See [Note: quantised weights]."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.parameters = unsharded_parameters(model)
        """With the biases that are kept beside them, by their names as the run began."""
        self._layers = {name: model.get_submodule(name.rpartition(".")[0]) for name in self.parameters}

    @property
    def nbytes(self) -> int:
        tensors = [each for _, own in self._weights() for each in own]
        return sum(each.nbytes for each in (*tensors, *self.biases().values()))

    def biases(self) -> dict[str, Tensor]:
        """They are kept and saved as buffers are."""
        ours = {id(each) for each in self.parameters.values() if not is_quantised(each)}
        return (
            {name: each for name, each in self._model.named_parameters() if id(each) in ours} if ours else {}
        )

    def names(self) -> list[str]:
        return [plain_name(name) for name, each in self._model.named_parameters() if is_quantised(each)]

    def state_dict_keys(self) -> set[str]:
        """Of the weights and their scales."""
        return {
            plain_name(f"{path}.{key}".lstrip("."))
            for path, layer in self._model.named_modules(remove_duplicate=False)
            if has_quantised_weight(layer)
            for key in (*scales_of(layer), *(k for k, v in own_parameters(layer).items() if is_quantised(v)))
        }

    def fingerprints(self) -> Fingerprints:
        return {
            name: [zlib.crc32(bytes_of(first)), *(_norm(each) for each in rest if each.is_floating_point())]
            for name, (first, *rest) in self._weights()
        }

    def check_frozen(self) -> None:
        for name, layer in self._layers.items():
            parameter = dict.get(own_parameters(layer), name.rpartition(".")[2])
            if parameter is None or not parameter.requires_grad:
                continue
            if is_quantised(parameter):
                raise UsageError(
                    f"{name} is quantised, and so cannot be trained. Freeze it with requires_grad_(False), "
                    "and train an adapter, as peft.get_peft_model makes one."
                )
            raise UsageError(
                f"{name} was frozen at sw.distribute, and belongs to a quantised layer, so its gradient "
                "would not be summed over the ranks. Unfreeze it before sw.distribute."
            )

    def check_biases(self) -> None:
        for name, layer in self._layers.items():
            bias, dtype = own_parameters(layer).get("bias"), getattr(layer, "compute_dtype", None)
            if bias is not None and bias.requires_grad and dtype not in (None, bias.dtype):
                raise UsageError(
                    f"The layer of {name} computes in {dtype}, and would convert its trained bias to that. "
                    f"Freeze the bias, or quantise with bnb_4bit_compute_dtype={bias.dtype}."
                )

    def check_alike(self, comm: Communicator) -> None:
        """Every rank must call it, with a model of the same structure."""
        everyones = compare(comm, self.fingerprints(), "distribute()") if self.parameters else []
        found = [differing(everyones[0], theirs) for theirs in everyones]
        if name := next((names[0] for names in found if names), None):
            ranks = [rank for rank, names in enumerate(found) if name in names]
            raise UsageError(
                f"{name} is quantised, and on {name_ranks(ranks)} it differs from rank 0's. Such weights "
                "are not broadcast: load the same files on every rank, or seed all alike before building."
            )

    def keep_layout(self) -> None:
        """In eval mode on some CPUs, bitsandbytes would repack a 4-bit weight for good. That rounds its
        scales, perhaps on one rank alone, and no gradient passes through the layer afterwards."""
        for layer in filter(has_quantised_weight, self._model.modules()):
            if "support_avx512bf16_for_cpu" in vars(layer):
                vars(layer)["support_avx512bf16_for_cpu"] = False

    def _weights(self) -> Iterator[tuple[str, list[Tensor]]]:
        for name, weight in self._model.named_parameters() if self.parameters else ():
            if is_quantised(weight):
                try:
                    scales = scales_of(self._model.get_submodule(name.rpartition(".")[0]))
                except NotImplementedError as error:
                    raise UsageError(
                        f"{name} is quantised, and its layer has no state_dict() ({error}), by which the "
                        "ranks could compare it. Leave that layer unquantised."
                    ) from None
                yield plain_name(name), [*plain_tensors(weight), *scales.values()]


def differing(ours: Fingerprints, theirs: Fingerprints) -> list[str]:
    """The names of those that differ, of the weights that both have."""

    def are_alike(one: list[Any], other: list[Any]) -> bool:
        norms = zip(one[1:], other[1:], strict=True)
        return (one[0], len(one)) == (other[0], len(other)) and all(
            math.isclose(*pair, rel_tol=_ROUNDING) for pair in norms
        )

    return [name for name in ours if name in theirs and not are_alike(ours[name], theirs[name])]


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.float()).nan_to_num())

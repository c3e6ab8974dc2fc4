"""Finds the tensors outside a model that get gradients from `Run.backward`, which scales them by rank."""

from collections.abc import Iterable

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from shardwise._torch import autograd


class UnreducedLeaves:
    """Walking autograd's graph at every step would be slow. So only the first loss is walked, and later
    passes ask about the parameters of the other optimizers that have stepped."""

    def __init__(self) -> None:
        self._suspects = WeakTensorKeyDictionary()
        self._found = WeakTensorKeyDictionary()
        self._has_walked = False

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._found

    def suspect(self, tensors: Iterable[Tensor]) -> None:
        self._suspects.update((tensor, None) for tensor in tensors)

    def watch(self, loss: Tensor) -> None:
        """For a backward pass that is about to start from `loss`."""
        if not self._has_walked:
            self._has_walked = True
            self._found.update((leaf, None) for leaf in autograd.leaves_behind(loss))
        elif self._suspects:
            loss.register_hook(self._look)

    def _look(self, _: Tensor) -> None:
        for tensor in list(self._suspects):
            if tensor.requires_grad and autograd.accumulates(tensor):
                self._found[tensor] = self._suspects.pop(tensor)

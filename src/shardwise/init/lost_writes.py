"""Finds a write that building a model on `meta` has lost, and that the default init does not repeat.

A meta tensor counts the writes that it is given, but not those through `.data`, nor those that torch skips
on meta, and a copy or a new parameter counts from zero. So the code that built the model is read as well.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from shardwise._torch.autograd import version
from shardwise._utils.references import is_scripts_own
from shardwise.checkpoint.errors import first_few
from shardwise.init.code_reader import MetaNamed, Reset, Write, read_method, read_script, reset_name
from shardwise.init.pretrained import is_pretrained


def lost_write(
    model: nn.Module, counts: Mapping[Tensor, int], written_by: Mapping[nn.Module, set[Tensor]]
) -> str | None:
    """`counts` has the default init's writes to each tensor, and `written_by` what each reset wrote."""

    def names(tensors: set[Tensor]) -> str:
        return first_few([n for n, t in (*model.named_parameters(), *model.named_buffers()) if t in tensors])

    for write in (*_Constructors(written_by).lost([model]), *_in_script(model)):
        return f"What was written to {names(set(write.targets))} is lost (see {write.where})"
    if counted := set(_miscounted(model, counts, written_by)):
        return f"What was written to {names(counted)} is lost"
    return None


def _miscounted(
    model: nn.Module, counts: Mapping[Tensor, int], written_by: Mapping[nn.Module, set[Tensor]]
) -> Iterator[Tensor]:
    """The tensors of torch's layers that count more writes than the default init made, and the parameters
    of a layer in which only some count any: either the others were replaced, or a copy was written to."""
    writers = Counter(tensor for each in written_by.values() for tensor in each)
    for layer in _stock_layers(model):
        own = [t for t in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)) if t.is_meta]
        yield from (t for t in own if 0 < counts[t] < version(t))
        left_to_layer = written_by.get(layer, set())
        parameters = [
            t for t in own if isinstance(t, nn.Parameter) and t in left_to_layer and writers[t] == 1
        ]
        if len({version(t) > 0 for t in parameters}) > 1:
            yield from parameters


def _stock_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Those that torch's constructors reset once, in torch's way: its own, and subclasses that leave that
    to it. Not those in the models and adapters of other libraries."""
    if _is_managed(module):
        return
    makers = (type(module), getattr(type(module), reset_name(module) or "", None))
    if any(str(getattr(maker, "__module__", "")).startswith("torch.nn.") for maker in makers):
        yield module
    for child in module.children():
        yield from _stock_layers(child)


def _is_managed(module: nn.Module) -> bool:
    """Whether transformers or PEFT initialises what is inside it."""
    return is_pretrained(module) or hasattr(type(module), "adapter_layer_names")


def _in_script(model: nn.Module) -> list[Write]:
    """What comes before the script names the meta device is for other models."""
    events = read_script(model)
    start = next((at for at, each in enumerate(events) if isinstance(each, MetaNamed)), 0)
    return [each for each in events[start:] if isinstance(each, Write)]


class _Constructors:
    def __init__(self, written_by: Mapping[nn.Module, set[Tensor]]) -> None:
        self._written_by = written_by
        self._read = functools.cache(read_method)

    def lost(self, path: list[nn.Module]) -> Iterator[Write]:
        """The lost writes of the last module's constructor, and of those of the modules inside it."""
        *parents, module = path
        is_trusted = any(map(_is_managed, path)) or hasattr(module, "peft_config")
        is_stock = type(module).__module__.startswith("torch.nn.")
        events = [] if is_stock else read_method(module, "__init__", is_trusted=is_trusted)
        for at, write in enumerate(events):
            if not isinstance(write, Write):
                continue
            before, after = ([e for e in part if isinstance(e, Reset)] for part in (events[:at], events[at:]))
            if write.is_creation and (after or not before):
                continue  # Only a reset can give that tensor values, so that is trusted.
            targets = set(write.targets)
            if after:
                targets -= self._written_by.get(module, set())
            if after or all(each.is_inherited for each in before):
                targets -= self._repeated(module, write)
            for parent in parents if targets else ():
                targets -= self._overwritten(parent, module) | self._repeated(parent, write)
            if targets:
                yield write._replace(targets=frozenset(targets))
        for child in module.children():
            if child not in path:
                yield from self.lost([*path, child])

    def _repeated(self, module: nn.Module, write: Write) -> set[Tensor]:
        """The tensors to which the module's reset does the same."""
        found: set[Tensor] = set()
        for each in self._read(module, reset_name(module) or ""):
            if isinstance(each, Write) and each.operation == write.operation:
                is_same = each.targets == write.targets
                found |= each.targets if is_same else each.targets & self._written_by.get(module, set())
        return found

    def _overwritten(self, parent: nn.Module, module: nn.Module) -> set[Tensor]:
        """The tensors that the parent's constructor resets after it has built the module."""
        resets = [each for each in self._read(parent, "__init__") if isinstance(each, Reset)]
        # A library's constructor builds none of the script's modules, so those came later.
        is_later = any(not (each.is_inherited and is_scripts_own(module)) for each in resets)
        return self._written_by.get(parent, set()) if is_later else set()

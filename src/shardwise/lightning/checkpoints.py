"""Lightning's checkpoints, as folders of `run.save`.

The run saves the model and the optimizers, each rank its own shards. The rest of Lightning's dict goes into
the run's `state`. In its `state_dict`, an entry that no hook has changed only names one of the run's tensors.
"""

import contextlib
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.core import saving
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise._torch.autograd import persistent_buffers
from shardwise._torch.compiling import plain_name
from shardwise._utils import stores
from shardwise._utils.stores import AnyPath
from shardwise.checkpoint import folder, load
from shardwise.checkpoint.errors import SAVE, explain_os_errors, on_rank_0
from shardwise.checkpoint.values import encode
from shardwise.comm.communicator import Communicator
from shardwise.errors import CheckpointError, ShardwiseWarning, UsageError
from shardwise.lightning.hooks import replaced, require
from shardwise.run.checkpointing.packing import ManifestSection, shards_of
from shardwise.run.frameworks import whole
from shardwise.run.run import Run
from shardwise.state.sharded_tensor import local_part

OURS = "shardwise"
"""The key of what we add to Lightning's dict."""
_ENTRY = "lightning"

# --- Saving ---


class _Stored:
    """As an object, it is neither read by `run.load`, nor warned of if a timer makes it differ by rank."""

    def __init__(self, contents: dict[str, Any]) -> None:
        self._contents = contents

    def state_dict(self) -> dict[str, Any]:
        return self._contents

    def load_state_dict(self, contents: dict[str, Any]) -> None:
        self._contents = contents


def save(
    run: Run,
    path: str,
    checkpoint: dict[str, Any],
    names: Mapping[str, str],
    optimizers: Sequence[Optimizer],
    others: Iterable[Optimizer],
) -> None:
    """`names` are those of `names_in_run`. The `others` are optimizers whose state is left out."""
    checkpoint = checkpoint | {OURS: checkpoint[OURS] | {"names": dict(names), "left_out": {}}}
    if "state_dict" in checkpoint:
        checkpoint["state_dict"] = {k: None if k in names else v for k, v in checkpoint["state_dict"].items()}
    for kind in (LightningModule, LightningDataModule):
        _leave_out_objects(checkpoint, kind, warns=run.rank == 0)
    target = folder.as_path(path)
    replaced_file = on_rank_0(run.comm, SAVE, lambda: _move_file_aside(target))
    with _emptied(others, "state", lambda: defaultdict(dict)), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* also holds checkpoints of another run", ShardwiseWarning)
        run.save(path, {_ENTRY: _Stored(whole(checkpoint)), **_named(optimizers)}, keep=1)

    def remove_what_it_replaces() -> None:
        for older in _saves_in(target)[:-1]:
            folder.remove(older)
        if replaced_file:
            folder.as_path(replaced_file).unlink()

    on_rank_0(run.comm, SAVE, remove_what_it_replaces)


def names_in_run(model: nn.Module, given: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """For each key that still has the tensor that Lightning was `given`, its name in the run's checkpoint."""
    owned = {**dict(model.named_parameters()), **persistent_buffers(model)}
    names = {id(tensor): f"model/{plain_name(name)}" for name, tensor in owned.items()}
    return {
        key: names[id(value)]
        for key, value in model.state_dict(keep_vars=True).items()
        if id(value) in names and key in now and now[key] is given.get(key)
    }


def remove(path: str) -> None:
    target = folder.as_path(path)
    with explain_os_errors(f"remove {target}", "Check its permissions."):
        if target.is_symlink() or target.is_file():
            target.unlink()
            return
        for each in _saves_in(target):
            folder.remove(each)
        if target.is_dir() and not any(target.iterdir()):
            target.rmdir()


def _saves_in(target: AnyPath) -> list[AnyPath]:
    """Oldest first."""
    found = stores.entries_in(target) if target.is_dir() else []
    return [each for each in found if each.name.startswith("save-") and folder.is_checkpoint(each)]


def _move_file_aside(target: AnyPath) -> str | None:
    """A file of another strategy's stays until the save is whole. A bucket can have both under one name."""
    if not (target.is_symlink() or target.is_file()):
        return None
    return str(target.replace(f"{target}.old") if isinstance(target, Path) else target)


def _leave_out_objects(checkpoint: dict[str, Any], kind: Any, *, warns: bool) -> None:
    """Of the hyperparameters, since `save_hyperparameters()` takes every argument, be it a module."""
    if (key := kind.CHECKPOINT_HYPER_PARAMS_KEY) not in checkpoint:
        return
    checkpoint.pop(kind.CHECKPOINT_HYPER_PARAMS_TYPE, None)
    given, kept = checkpoint[key], {}
    for name in given:
        with contextlib.suppress(UsageError):
            encode(given[name], name, {})
            kept[name] = given[name]
    checkpoint[key], checkpoint[OURS]["left_out"][key] = kept, (lost := [k for k in given if k not in kept])
    if lost and warns:
        warnings.warn(
            f"The checkpoint leaves out the hyperparameters {lost}, since loading such objects would run "
            "code. Pass them to load_from_checkpoint.",
            ShardwiseWarning,
            stacklevel=1,
        )


def _named(optimizers: Sequence[Optimizer]) -> dict[str, Optimizer]:
    return {f"optimizer {number}": each for number, each in enumerate(optimizers)}


@contextlib.contextmanager
def _emptied(optimizers: Iterable[Optimizer], attribute: str, empty: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in optimizers:
            stack.enter_context(replaced(each, attribute, empty()))
        yield


# --- Loading ---


def is_folder(path: object) -> bool:
    """Whether it is ours to read, and not a file or a download."""
    try:
        return not str(path).startswith(("http://", "https://")) and folder.as_path(path).is_dir()
    except UsageError:  # Lightning also takes open files, and URLs that we do not.
        return False


def read(path: object, comm: Communicator | None, like: Mapping[str, Any]) -> dict[str, Any]:
    """Lightning's dict. A weight that is sharded in `like` comes sharded in the same way."""
    found = load.open_newest(folder.as_path(path), comm)
    if found is None or _ENTRY not in found.values["state"]:
        raise CheckpointError(
            f"{path} holds no checkpoint of Lightning's. Give a path that ModelCheckpoint or "
            "trainer.save_checkpoint wrote, such as last.ckpt."
        )
    checkpoint: dict[str, Any] = ManifestSection("state", {}).read(found, _ENTRY, 0)
    tensors: dict[str, Tensor] = {}
    for key, name in checkpoint[OURS].pop("names").items():
        if name not in tensors:
            tensors[name] = _read_like(found, name, like.get(key))
        checkpoint["state_dict"][key] = tensors[name]
    return checkpoint


def _read_like(found: load.Checkpoint, name: str, like: object) -> Tensor:
    if isinstance(like, Tensor) and like.shape == found.metas[name].shape and shards_of(like, None):
        shards = shards_of(tensor := torch.zeros_like(like), None)
        assert shards is not None
        found.read_into(name, shards)
        return tensor
    return found.read(name)


def restore_run(
    run: Run, path: str, model: nn.Module, optimizers: Sequence[Optimizer], others: Iterable[Optimizer]
) -> None:
    """The optimizers, generators and unused gradients. The weights stay as Lightning has loaded them."""
    tensors = [*model.parameters(), *model.buffers()]
    with torch.no_grad():
        kept = [local_part(each).to("cpu", copy=True) for each in tensors]
        with _emptied(others, "param_groups", list):
            run.load(path, _named(optimizers))
        for tensor, values in zip(tensors, kept, strict=True):
            local_part(tensor).copy_(values)


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The dict of a checkpoint that `Strategy` saved, with whole weights and no optimizer state.

    One process may call it alone. `torch.save` makes of it a file that Lightning reads without Shardwise.
    """
    checkpoint = read(path, None, {})
    checkpoint.pop("optimizer_states", None)
    return checkpoint


def extend_load_from_checkpoint() -> None:
    """It has no hook, and would open the folder as a file."""
    require(saving, "pl_load", "_load_state")
    stock: Any = saving
    load_file, load_state = stock.pl_load, stock._load_state

    def load_any(path: Any, map_location: Any = None, **options: Any) -> Any:
        if not is_folder(path):
            return load_file(path, map_location=map_location, **options)
        checkpoint = read_checkpoint(path)
        if isinstance(map_location, str | torch.device):
            weights = checkpoint["state_dict"]
            weights.update({k: v.to(map_location) for k, v in weights.items() if isinstance(v, Tensor)})
        return checkpoint

    def load_if_complete(kind: Any, checkpoint: dict[str, Any], /, **options: Any) -> Any:
        key = kind.CHECKPOINT_HYPER_PARAMS_KEY
        left_out = checkpoint.get(OURS, {}).get("left_out", {}).get(key, ())
        if missing := [name for name in left_out if name not in checkpoint[key]]:  # It may have a default.
            raise CheckpointError(
                f"The checkpoint could not hold the hyperparameter {missing[0]}. Pass it, as in "
                f"{kind.__name__}.load_from_checkpoint(path, {missing[0]}=...)."
            )
        return load_state(kind, checkpoint, **options)

    stock.pl_load, stock._load_state = load_any, load_if_complete

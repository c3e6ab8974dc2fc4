"""Finds the newest checkpoint that is whole, and reads tensors from it in any layout."""

import errno
import functools
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise.checkpoint.errors import LOAD, all_gather_results, explain_os_errors, on_rank_0
from shardwise.checkpoint.lineage import History
from shardwise.checkpoint.manifest import Damage, Manifest, ShardFile, shard_name
from shardwise.checkpoint.safetensors import BLOCK
from shardwise.checkpoint.tensors import LocalShards, TensorMeta
from shardwise.comm.communicator import Communicator
from shardwise.errors import CheckpointError, ShardwiseWarning
from shardwise.layout import chunk

_REMEDY = "Check the path and its permissions."
_IN_CACHE = 1 << 19  # Bytes to check at a time, so that they are still in the processor's cache.


class Checkpoint:
    def __init__(self, path: Path, manifest: Manifest) -> None:
        # Importing torch.distributed.checkpoint takes a fifth of a second, which only its users should pay.
        from shardwise.checkpoint.dcp import BoxLoadPlanner, ShardReader

        self.path, self.values, self.world_size = path, manifest.values, len(manifest.shards)
        self.metas: dict[str, TensorMeta] = {name: entry.meta for name, entry in manifest.tensors.items()}
        self.reader, self._planner = ShardReader(path, manifest), BoxLoadPlanner()
        self._metadata = self.reader.read_metadata()

    def read_into(self, name: str, shards: LocalShards) -> None:
        """Writes this rank's boxes of a tensor, converting them to the type of `shards`."""
        assert shards.shape == self.metas[name].shape
        self._planner.set_up_planner({name: shards}, self._metadata)
        with explain_os_errors(f"read {self.path}", _REMEDY):
            self.reader.read_data(self._planner.create_local_plan(), self._planner)

    def read(self, name: str) -> Tensor:
        tensor = torch.empty(self.metas[name].shape, dtype=self.metas[name].dtype, device="cpu")
        self.read_into(name, LocalShards.whole(tensor))
        return tensor


def open_newest(
    folder: Path,
    comm: Communicator | None = None,
    history: History | None = None,
    suits: Callable[[Checkpoint], bool] = lambda _: True,
) -> Checkpoint | None:
    """None if there is no checkpoint. With `comm`, the ranks share the checking, and all decide alike.

    Where several runs have saved to `folder`, it is the one in `history`, or else the only one that `suits`.
    """
    rank, size = (comm.rank, comm.world_size) if comm else (0, 1)

    def on_all(task: Callable[[], Any]) -> list[Any]:
        return all_gather_results(comm, LOAD, task) if comm else [task()]

    def fits(path: Path) -> bool:
        try:
            return suits(Checkpoint(path, Manifest.read(path)))
        except Damage:
            return True

    def candidates() -> list[str]:
        with explain_os_errors(f"read {folder}", _REMEDY):
            paths = (history or History()).candidates(folder, fits)
            if not paths and (folder / ".metadata").exists():
                raise CheckpointError(
                    f"{folder} was written by torch.distributed.checkpoint, whose metadata is a pickle and "
                    "could run code. If you trust it, load it into the model with torch, before "
                    "sw.distribute."
                )
        return [str(path.relative_to(folder)) for path in paths]

    manifests: dict[Path, Manifest] = {}

    def examine(path: Path) -> str | None:
        with explain_os_errors(f"read {path}", "Every rank needs access to it, at the same path."):
            path.stat()
            try:
                manifests[path] = Manifest.read(path)
                _verify(path, manifests[path].shards, rank, size)
            except Damage as damage:
                return str(damage)
        return None

    damaged = []
    for name in on_rank_0(comm, LOAD, candidates) if comm else candidates():
        path = folder / name
        if damage := next(filter(None, on_all(functools.partial(examine, path))), None):
            damaged.append(f"{path} is damaged: {damage}.")
            continue
        if comm and len(set(comm.exchange(manifests[path].digest, LOAD))) > 1:
            raise CheckpointError(
                f"The ranks found different checkpoints as {path.name}. Give all of them one shared folder."
            )
        if damaged:
            message = " ".join([*damaged, f"Falling back to the older {path.name}."])
            warnings.warn(message, ShardwiseWarning, stacklevel=4)
        return Checkpoint(path, manifests[path])
    if damaged:
        remedy = "There is no older checkpoint. Restore a copy, or move the folder away to start afresh."
        raise CheckpointError(" ".join([*damaged, remedy]))
    return None


def _verify(path: Path, shards: list[ShardFile], rank: int, size: int) -> None:
    """Checks a run of the blocks: on an unchanged layout, much the same that this rank will then read."""
    blocks = [(index, block) for index, shard in enumerate(shards) for block in range(len(shard.checksums))]
    buffer = memoryview(bytearray(_IN_CACHE))
    for index, block in (blocks[place] for place in chunk(len(blocks), size, rank)):
        shard, file_path = shards[index], path / shard_name(index)
        if not file_path.is_file():
            raise Damage(f"{file_path.name} is missing")
        if (actual := file_path.stat().st_size) != shard.size:
            raise Damage(f"{file_path.name} has {actual} bytes, where {shard.size} were written")
        checksum = 0
        try:
            with file_path.open("rb") as file:
                file.seek(block * BLOCK)
                for _ in range(BLOCK // _IN_CACHE):
                    checksum = zlib.crc32(buffer[: file.readinto(buffer)], checksum)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            raise Damage(f"{file_path.name} cannot be read: {error.strerror}") from None
        if checksum != shard.checksums[block]:
            first, end = block * BLOCK, min((block + 1) * BLOCK, shard.size)
            raise Damage(f"{file_path.name} was altered: bytes {first} to {end} do not match their checksum")

"""Saves, loads and exports a run.

`checkpoint.load` is imported when it is first needed. It imports `torch.distributed.checkpoint`, which takes
a fifth of a second.
"""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from shardwise.checkpoint.errors import EXPORT, LOAD, SAVE, on_rank_0, raise_on_all_ranks
from shardwise.checkpoint.export import export_shards
from shardwise.checkpoint.folder import History, as_path
from shardwise.checkpoint.frozen import Frozen
from shardwise.checkpoint.planner import SavePlanner
from shardwise.checkpoint.rank_tree import decide_on_rank_0
from shardwise.checkpoint.save import AsyncSaver, Save
from shardwise.engine.base import Engine
from shardwise.engine.rng import Randomness, script_generators
from shardwise.errors import CheckpointError, ShardwiseWarning, UsageError
from shardwise.run.checkpointing import optimizers
from shardwise.run.checkpointing.frozen import FrozenParams
from shardwise.run.checkpointing.model import ModelState, OutsideState
from shardwise.run.checkpointing.optimizers import NamedOptimizer, OptimizerRegistry
from shardwise.run.checkpointing.packing import ManifestSection, Packer, merge_keepers
from shardwise.run.checkpointing.pairing import pair_optimizers
from shardwise.run.curves import Curves
from shardwise.run.optimizer_hooks import OptimizerHooks
from shardwise.state.sync_checkpoint import restore_policy_state

if TYPE_CHECKING:
    from shardwise.checkpoint.load import Checkpoint
    from shardwise.graph.execute.steps import GraphSteps


class Saver:
    def __init__(
        self,
        engine: Engine,
        optimizers: Sequence[Optimizer],
        optimizer_hooks: OptimizerHooks,
        randomness: Randomness,
        planned: "GraphSteps | None",
        curves: Curves,
    ) -> None:
        self._curves = curves
        self._engine, self._state, self._comm = engine, engine.state, engine.state.axes.everyone
        self._optimizer_hooks, self._randomness, self._planned = optimizer_hooks, randomness, planned
        self._optimizers, self._loss_scale = optimizers, optimizer_hooks.loss_scale
        self._model, self._frozen = ModelState(self._state), FrozenParams(self._state)
        self._registry = OptimizerRegistry(
            optimizers, self._model.params, self._state.gradients, lambda: randomness.calls["backward"]
        )
        optimizer_hooks.before_step_listeners.append(self._registry.note_step)
        optimizer_hooks.after_step_listeners.append(self._registry.note_step)  # For a closure's gradients.
        self._history, self._planner = History(), SavePlanner()
        self._async_saver: AsyncSaver | None = None

    def save(
        self,
        path: str | os.PathLike[str],
        user_state: Mapping[str, Any],
        *,
        background: bool,
        keep: int,
        frozen: bool,
    ) -> None:
        folder = as_path(path)
        _check_state(user_state)
        if type(keep) is not int or keep < 1:
            raise UsageError(f"keep must be a positive integer, not {keep!r}.")
        if type(frozen) is not bool:
            raise UsageError(f"frozen must be True or False, not {frozen!r:.80}.")
        self._begin(SAVE)
        self._optimizer_hooks.finish_gradients()
        drift = self._sync_and_compare(user_state, SAVE)
        packer = Packer()
        values = self._pack(packer, user_state, {} if frozen else self._frozen.unchanged(SAVE))
        save = Save(
            self._comm,
            folder,
            packer.tensors,
            values,
            keep=None if drift else keep,  # The older ones may be from before the ranks diverged.
            spread=not (drift or self._state.in_local_sgd_phase),  # Replicas that differ must not be mixed.
            own=packer.own,
            history=self._history,
            planner=self._planner,
        )
        if background and not drift:
            self._async_saver = self._async_saver or AsyncSaver(self._comm)
            self._async_saver.start(save)
            self._comm.barrier()  # In shared memory, a rank that went on could change another's shard.
        else:
            save.write(self._comm)
        if drift:
            raise UsageError(
                f"{drift} The first replica's state is saved in {folder}, and no older checkpoint is removed."
            )
        if self._registry.step_is_due:
            warnings.warn(
                "run.save came between a backward and its step, so the checkpoint holds the gradients too. A "
                "run that resumes from it must go on from that point, and not repeat those batches.",
                ShardwiseWarning,
                stacklevel=3,
            )

    def load(
        self, path: str | os.PathLike[str], user_state: Mapping[str, Any], *, missing_ok: bool
    ) -> dict[str, Any] | None:
        from shardwise.checkpoint.load import open_newest

        folder = as_path(path)
        _check_state(user_state)
        self._begin(LOAD)
        checkpoint = open_newest(folder, self._comm, self._history, self._model.is_compatible)
        if checkpoint is not None:
            plain, found = self._restore(checkpoint, user_state), checkpoint.path
            on_rank_0(self._comm, LOAD, lambda: self._history.loaded(found, by_name=found == folder))
            return plain
        if missing_ok:
            return None
        raise CheckpointError(
            f"There is no checkpoint in {folder}. Check the path, or pass missing_ok=True to start afresh."
        )

    def export(
        self, path: str | os.PathLike[str], *, overwrite: bool, dtype: torch.dtype | None = None
    ) -> None:
        folder = as_path(path)
        if type(overwrite) is not bool:
            raise UsageError(f"overwrite must be True or False, not {overwrite!r:.80}.")
        if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
            raise UsageError(
                f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {dtype!r:.80}."
            )
        self._begin(EXPORT)
        drift = self._sync_and_compare({}, EXPORT)
        packer, rank = Packer(), self._comm.rank
        with raise_on_all_ranks(self._comm, EXPORT):
            values = self._model.pack(packer, rank, {})
        keepers = decide_on_rank_0(self._comm, EXPORT, lambda: packer.unknown_layouts(rank), merge_keepers)
        packer.gather_unknown_layouts(keepers, rank)
        export_shards(self._comm, folder, values, packer.tensors, overwrite=overwrite, dtype=dtype)
        if drift:
            raise UsageError(f"{drift} The weights are exported to {folder} all the same.")

    def close(self) -> None:
        """Waits for a save in the background."""
        async_saver, self._async_saver = self._async_saver, None
        if async_saver:
            async_saver.close()

    def _begin(self, label: str) -> None:
        engine = self._engine
        if engine.is_gathered:
            raise UsageError(f"run.{label} cannot work inside run.gathered(). Call it outside.")
        engine.check_model()
        engine.check_idle(f"run.{label}")
        engine.barrier(label)
        if self._async_saver:
            self._async_saver.wait()

    def _sync_and_compare(self, user_state: Mapping[str, Any], label: str) -> str | None:
        """Makes local-SGD replicas equal. Returns how the state differs where it should not."""
        self._state.synchronise()
        if self._state.in_local_sgd_phase:
            self._state.drift.forget_steps()
        stepped = (named.optimizer for named in self._registry.find(user_state))
        drift = self._state.drift.find_difference(dict.fromkeys((*self._optimizers, *stepped)), label)
        lost_write = self._frozen.find_lost_write(label)
        return drift or lost_write

    def _pack(
        self, packer: Packer, user_state: Mapping[str, Any], left_out: Mapping[str, Frozen]
    ) -> dict[str, Any]:
        """Fills `packer` with this rank's tensors, and returns the manifest's values, if this is rank 0."""
        rank, params = self._comm.rank, self._model.params()
        sections = {name: ManifestSection(name, params) for name in ("state", "run")}
        values: dict[str, Any] = {"plan": self._planned and self._planned.state_dict()}

        def pack() -> dict[str, Any]:
            found = self._registry.find(user_state)
            values["model"] = self._model.pack(packer, rank, left_out)
            values["model"]["quantised"] = self._frozen.quantised
            self._model.pack_gradients(packer, self._registry.awaiting_step())
            values["policy"] = self._model.pack_policy(packer)
            own = {
                "randomness": self._randomness,
                "loss_scale": self._loss_scale,
                "curves": self._curves,
                "outside": OutsideState(self._state, self._optimizers).state_dict(),
                **script_generators(self._state.device),
            }
            return {
                "optimizers": [named.pack(packer, f"optimizer/{n}") for n, named in enumerate(found)],
                "state": sections["state"].pack(packer, self._other_state(user_state, found)),
                "run": sections["run"].pack(packer, own),
                "keepers": packer.unknown_layouts(rank),
                "rank": rank,
            }

        def decide(notes: dict[str, Any]) -> dict[str, Any]:
            values["optimizers"] = notes.pop("optimizers")
            for saved in values["optimizers"]:
                del saved["checksums"]
            return notes

        agreed = decide_on_rank_0(self._comm, SAVE, pack, _merge_notes, decide)
        packer.gather_unknown_layouts(agreed["keepers"], rank)
        return values | {name: entries.finish(packer, agreed[name]) for name, entries in sections.items()}

    def _restore(self, checkpoint: "Checkpoint", user_state: Mapping[str, Any]) -> dict[str, Any]:
        """All that can refuse the checkpoint does so, on every rank, before the model is touched."""
        comm, params = self._comm, self._model.params()
        entries = ManifestSection("state", params)
        found = self._registry.find(user_state)
        user_state = self._other_state(user_state, found)
        outside = OutsideState(self._state, self._optimizers)
        with raise_on_all_ranks(comm, LOAD):
            self._model.check(checkpoint)
            pairs = pair_optimizers(found, checkpoint.values["optimizers"], checkpoint.path)
            entries.check(checkpoint, user_state, comm.world_size)
            outside.check(checkpoint)
        self._frozen.check(checkpoint)
        with raise_on_all_ranks(comm, LOAD):
            plain = entries.restore(checkpoint, user_state, comm.rank, comm.world_size)
        try:
            with raise_on_all_ranks(comm, LOAD):
                self._model.restore(checkpoint)
                for named, saved in pairs:
                    named.restore(checkpoint, saved)
                outside.restore()
                self._restore_run_state(checkpoint)
                self._registry.note_load(checkpoint, pairs)
                policy = self._model.read_policy(checkpoint)
        except CheckpointError as error:
            message = f"{error} The model and its optimizer are partly loaded: load again before training."
            raise CheckpointError(message) from error.__cause__
        restore_policy_state(self._state, [named.optimizer for named, _ in pairs], *policy)
        self._state.drift.forget_steps()
        if self._registry.awaiting_step():
            self._optimizer_hooks.check_overflow()
        return plain

    def _restore_run_state(self, checkpoint: "Checkpoint") -> None:
        entries, rank = ManifestSection("run", {}), self._comm.rank
        self._randomness.load_state_dict(entries.read(checkpoint, "randomness", 0))
        if self._loss_scale and (scale := entries.read(checkpoint, "loss_scale", 0)):
            self._loss_scale.load_state_dict(scale)
        if "curves" in checkpoint.values["run"]:
            self._curves.load_state_dict(entries.read(checkpoint, "curves", 0))
        else:  # Version 0.1.0 did not count the steps, but most optimizers do.
            steps = [
                each.get("step", 0) for optimizer in self._optimizers for each in optimizer.state.values()
            ]
            self._curves.load_state_dict(
                {"step": int(max(steps, default=0)) or self._randomness.calls["backward"]}
            )
        if self._planned:
            self._planned.load_state_dict(checkpoint.values.get("plan"))
        # Generators that were equal stay so. Where they differed, a rank that is new keeps its own.
        for name, generator in script_generators(self._state.device).items():
            saved = checkpoint.values["run"].get(name)
            if saved and ("value" in saved or rank < checkpoint.world_size):
                generator.load_state_dict(entries.read(checkpoint, name, rank))

    def _other_state(self, user_state: Mapping[str, Any], found: Sequence[NamedOptimizer]) -> dict[str, Any]:
        """A script may list the model and its optimizers, which are saved anyway."""
        known = {id(self._state.model), *(id(named.optimizer) for named in found)}
        return {name: value for name, value in user_state.items() if id(value) not in known}


def _merge_notes(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """What two ranges of ranks have packed."""
    if len(earlier["optimizers"]) != len(later["optimizers"]):
        raise UsageError("The ranks have different numbers of optimizers. Pass them all to sw.distribute.")
    ranks = earlier["rank"], later["rank"]
    return earlier | {
        "optimizers": list(map(optimizers.merge, earlier["optimizers"], later["optimizers"])),
        "keepers": merge_keepers(earlier["keepers"], later["keepers"]),
        **{name: ManifestSection.compare(earlier[name], later[name], ranks) for name in ("state", "run")},
    }


def _check_state(user_state: object) -> None:
    if not isinstance(user_state, Mapping) or not all(isinstance(name, str) for name in user_state):
        raise UsageError(
            f"state must be a dict with names for keys, such as {{'batches': batches}}, "
            f"not {user_state!r:.80}."
        )

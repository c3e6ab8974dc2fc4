"""Decides which saved optimizer each of a run's optimizers resumes from."""

import warnings
from collections.abc import Sequence

from shardwise._utils.stores import AnyPath
from shardwise.errors import CheckpointError, ShardwiseWarning
from shardwise.run.checkpointing.optimizers import NamedOptimizer, SavedOptimizer


def pair_optimizers(
    optimizers: Sequence[NamedOptimizer], all_saved: Sequence[SavedOptimizer], path: AnyPath
) -> list[tuple[NamedOptimizer, SavedOptimizer]]:
    """Each gets what was saved under its key. The rest get those that fit them, in order."""
    by_key = {key: saved for saved in all_saved for key in saved.get("keys", ())}
    chosen: dict[NamedOptimizer, SavedOptimizer] = {}
    for named in optimizers:
        if keys := [key for key in named.keys if key in by_key]:
            chosen[named] = by_key[keys[0]]
            if named.mismatch(chosen[named]):
                raise _mismatch_error(named, chosen[named], path)

    def left() -> list[SavedOptimizer]:
        return [saved for saved in all_saved if not any(saved is each for each in chosen.values())]

    rest = [named for named in optimizers if named not in chosen]
    for place, named in enumerate(rest):
        if fitting := [saved for saved in left() if not named.mismatch(saved)]:
            rivals = [each for each in rest[place:] if not all(map(each.mismatch, fitting))]
            chosen[named] = _choose(fitting, rivals, path)
    for named in rest:
        if named not in chosen:
            if overlapping := [saved for saved in left() if named.overlap(saved)]:
                raise _mismatch_error(named, overlapping[0], path)
            message = f"{path} holds no state for this run's {named.kind}, which stays as it is."
            warnings.warn(message, ShardwiseWarning, stacklevel=1)
    return [(named, chosen[named]) for named in optimizers if named in chosen]


def _choose(
    fitting: Sequence[SavedOptimizer], rivals: Sequence[NamedOptimizer], path: AnyPath
) -> SavedOptimizer:
    """The one for the first of `rivals`. If they cannot take all, the replaced ones are left out."""
    in_use = [saved for saved in fitting if not saved.get("replaced")]
    fact = f"{path} holds {len(fitting)} {rivals[0].kind} optimizers of the same parameters"
    if len(fitting) > len(rivals) != len(in_use):
        keys = [key for saved in fitting for key in saved.get("keys", ())]
        raise CheckpointError(
            f"{fact}, and it is unclear which this run's should resume from. Build all {len(fitting)} before "
            "run.load, and pass them in the order in which they were first used."
            + (f" Or pass yours under the key that it was saved with, of {keys}." if keys else "")
        )
    if len(fitting) > 1 and len(keys := [each.keys[0] for each in rivals if each.keys]) > 1:
        message = f"{fact}, and does not know them as {keys}. They are loaded in that order."
        warnings.warn(message, ShardwiseWarning, stacklevel=1)
    return in_use[0] if len(fitting) > len(rivals) else fitting[0]


def _mismatch_error(named: NamedOptimizer, saved: SavedOptimizer, path: AnyPath) -> CheckpointError:
    return CheckpointError(
        f"{path} is of another optimizer: {named.mismatch(saved)}. Build the optimizer as it was. "
        "To take only the weights, build the new one after run.load."
    )

"""Guesses why a step differs."""

import math
from collections.abc import Iterator

from shardwise.cli.comparison.verdict import Step, Verdict


def likely_causes(verdict: Verdict, step: Step) -> list[str]:
    return list(_evident(verdict, step)) or [_by_elimination(verdict, step)]


def _evident(verdict: Verdict, step: Step) -> Iterator[str]:
    many, one, ranks = step.many[0], step.one[0], verdict.ranks
    kinds = {gap.kind for gap in step.faults}
    if verdict.many.has_sync_policy:
        yield "A sync policy departs from the single-device result by design. Check without it."
    names = [*(gap.name for gap in step.faults), *step.drifted]
    if stray := next((name for name in names if ".param_groups[" in name), None):
        yield f"{stray} is in no distributed model, so each rank trains its own. Distribute its model."
    elif step.drifted and not verdict.many.has_sync_policy:
        yield "The script changes weights, gradients or the optimizer's settings on only some of the ranks."
    if step.rates_differ:
        yield f"The learning rate is {many.rates} on {ranks} ranks, and {one.rates} on one."
    if not kinds & {"loss", "gradient"}:
        return
    if sum(many.rows) != sum(one.rows):
        yield (
            f"The {ranks} ranks got {sum(many.rows)} rows between them, and one rank got {sum(one.rows)}. "
            "Keep the global batch the same size, as run.batches does."
        )
    elif many.digest != one.digest:
        yield (
            f"The {ranks} ranks got other inputs than one rank did: other samples, other padding, or other "
            "random draws. Use run.batches, and seed any noise or augmentation by the sample."
        )
    if verdict.one.batch_norm and verdict.many.has_local_statistics:
        yield (
            f"{verdict.one.batch_norm} is a BatchNorm, which under a data-parallel strategy takes its "
            "statistics from each rank's own rows. Pass sw.distribute batch_norm='global', "
            "or use strategy 'auto'."
        )
    if verdict.many.has_plain_loop and len(set(many.rows)) > 1:
        yield (
            f"The ranks got {many.rows} rows, but loss.backward() weights them equally. "
            "Use run.backward(loss_fn, batch)."
        )
    losses = step.gaps("loss")
    if losses and all(math.isclose(gap.other_size * ranks, gap.size, rel_tol=0.02) for gap in losses):
        yield f"The loss is 1/{ranks} of one rank's, so it is a sum over the rows. Take their mean."


def _by_elimination(verdict: Verdict, step: Step) -> str:
    kinds = {gap.kind for gap in step.faults}
    if "loss" in kinds:
        use = "use run.backward and " if verdict.many.has_plain_loop else ""
        return (
            f"The loss is no mean over rows. If it is a mean over tokens or the like, {use}return "
            "sw.Loss(value, weight=their_count). If rows interact, as in a contrastive loss, use "
            "strategy 'auto'."
        )
    if "gradient" in kinds:
        return (
            "Something between the loss and the step treats one rank's part of a gradient as the whole, "
            "such as a hook that clamps it. Change gradients after backward."
        )
    if "weight" in kinds:
        return (
            "The same gradients gave another step. The optimizer's settings or state depend on the ranks, "
            "or the script changes the weights on only some of them."
        )
    return "The buffer is updated from each rank's own rows. Use strategy 'auto', or reduce it with run.comm."

"""Puts a verdict into words, with its likely cause."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator

from shardwise._utils.units import plural
from shardwise.tools.check.verdict import Gap, StepComparison, Verdict, relative

# --- Likely causes ---

_USE_GLOBAL = "Train on global batches: take them from run.batches, without batch='local' or run.local."
_DEPENDS_ON_RANKS = (
    "is computed from something that depends on the ranks, such as run.local, the world size, or a plain "
    "tensor that differs between them. A global batch needs none of those."
)


def likely_causes(verdict: Verdict, step: StepComparison) -> list[str]:
    return list(_evident(verdict, step)) or [_by_elimination(verdict, step)]


def _evident(verdict: Verdict, step: StepComparison) -> Iterator[str]:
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
    elif many.order != one.order and verdict.many.draws_differ_from is None:
        yield (
            f"The {ranks} ranks got one rank's rows in another order, so each row got other dropout masks, "
            "noise or neighbours. Use run.batches."
        )
    if verdict.one.batch_norm and verdict.many.has_local_statistics:
        yield (
            f"{verdict.one.batch_norm} is a BatchNorm, which was told to take its statistics from each "
            "rank's own rows. Pass sw.distribute batch_norm='global'."
        )
    if verdict.many.has_plain_loop and len(set(many.rows)) > 1:
        yield f"The ranks got {many.rows} rows, but loss.backward() weights them equally. {_USE_GLOBAL}"
    losses = step.gaps("loss") if verdict.many.has_local_loss else []
    if losses and all(math.isclose(gap.other_size * ranks, gap.size, rel_tol=0.02) for gap in losses):
        yield f"The loss is 1/{ranks} of one rank's, so it is a sum over the rows. {_USE_GLOBAL}"


def _by_elimination(verdict: Verdict, step: StepComparison) -> str:
    kinds = {gap.kind for gap in step.faults}
    if "loss" in kinds and verdict.many.has_local_loss:
        return (
            f"Each rank computes the loss of its own rows, and it is no mean over rows. {_USE_GLOBAL} For a "
            "mean over tokens or the like, run.backward also takes sw.Loss(value, weight=their_count)."
        )
    if "loss" in kinds:
        return f"The loss {_DEPENDS_ON_RANKS}"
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
    if verdict.many.has_local_loss:
        return f"The buffer is updated from each rank's own rows. {_USE_GLOBAL}"
    return f"The buffer {_DEPENDS_ON_RANKS}"


# --- The report ---

_COLUMNS = {"loss": "loss", "gradient": "gradients", "weight": "weights", "buffer": "buffers"}


def describe(verdict: Verdict, steps: int) -> str:
    remarks = [_wrap(f"Note: {remark}") for remark in _remarks(verdict, steps)]
    return "\n\n".join("\n".join(part) for part in (_table(verdict), remarks, _conclusion(verdict)) if part)


def _table(verdict: Verdict) -> list[str]:
    if not verdict.steps:
        return []
    kinds = [kind for kind in _COLUMNS if any(step.gaps(kind) for step in verdict.steps)]
    rows = [("relative difference", [_COLUMNS[kind] for kind in kinds])]
    rows += [(step.name, [_cell(step, kind) for kind in kinds]) for step in verdict.steps]
    width = max(len(name) for name, _ in rows)
    return [name.ljust(width) + "".join(f"{cell:>12}" for cell in cells) for name, cells in rows]


def _cell(step: StepComparison, kind: str) -> str:
    if not (gaps := step.gaps(kind)):
        return "-"
    return f"{error:.1e}" if (error := relative(gaps)) else "0"


def _remarks(verdict: Verdict, steps: int) -> Iterator[str]:
    many, one = verdict.many, verdict.one
    if one.has_dropout:
        yield (
            "Dropout was turned off in all runs. The ranks can draw one rank's masks only for global "
            "batches, under a data-parallel strategy."
        )
    if not one.is_seeded:
        yield (
            "The script does not seed torch, so the check did, alike on every rank. If it makes or shuffles "
            "its own data, it must do so too."
        )
    if verdict.has_random_start:
        yield "The first weights differ from run to run, so all runs took those of the first."
    if skipped := sum(step.overflowed for step in verdict.steps):
        yield f"Not compared: {plural(skipped, 'step')} whose gradients overflowed in fp16."
    if verdict.differs:
        return
    if blank := sum(not (step.counts or step.overflowed) for step in verdict.steps):
        yield f"Not counted: {plural(blank, 'step')} whose gradients were all zero or missing."
    gradients = [gap for step in verdict.steps for gap in step.gaps("gradient")]
    trained = {gap.name for gap in gradients if gap.size}
    if zeros := list(dict.fromkeys(gap.name for gap in gradients if gap.name not in trained)):
        others = f" and of {plural(len(zeros) - 1, 'other weight')}" * (len(zeros) > 1)
        yield f"The gradient of {zeros[0]}{others} was zero in every step."
    if not many.was_stopped:
        yield f"The script ended before it had taken {steps} steps."
    for name in many.idle_optimizers:
        yield f"Not checked: {name}, which took no step. Try more --steps."
    if (allowance := max(step.allowance for step in verdict.steps)) >= 0.005:
        sharper = "" if one.precision in ("float32", "float64") else " A check in fp32 is far sharper."
        yield f"In {one.precision}, rounding could hide a fault of {allowance:.1%} of the gradients.{sharper}"


def _conclusion(verdict: Verdict) -> list[str]:
    ranks = verdict.ranks
    if not verdict.differs:
        counts = Counter(step.optimizer for step in verdict.steps if step.counts)
        scope = " and ".join(f"{plural(count, 'step')} of {name}" for name, count in counts.items())
        later = ["  Later steps were not checked. --steps N compares more."] * verdict.many.was_stopped
        return [_wrap(f"Same: {ranks} ranks agree with one, up to rounding, in {scope}."), *later]
    if verdict.steps and (step := verdict.steps[-1]).differs:
        causes = [_wrap(f"Likely cause: {cause}") for cause in likely_causes(verdict, step)]
        return [f"Different: {ranks} ranks first depart from one at {step.name}.", *_faults(step), *causes]
    if gap := verdict.other_start:
        return [
            f"Different: {ranks} ranks start from other values than one.",
            f"  The {gap.kind} {gap.name} {_differs(gap)}.",
            "Likely cause: The script seeds, initialises or loads the model by the number of ranks.",
        ]
    assert verdict.divergence is not None
    many, one = verdict.divergence
    return [
        _wrap(f"Different: on {ranks} ranks the script {many}, where on one rank it {one}."),
        "Likely cause: The number of batches, or a branch in the script, depends on the number of ranks.",
    ]


def _faults(step: StepComparison) -> Iterator[str]:
    for kind in _COLUMNS:
        faults = [gap for gap in step.faults if gap.kind == kind]
        if not faults:
            continue
        first, worst = faults[0], max(faults, key=lambda gap: relative([gap]))
        if kind == "loss":
            yield f"  The loss {_differs(first)}."
            continue
        yield f"  The {'gradient of' if kind == 'gradient' else kind} {first.name} {_differs(first)}."
        if len(faults) > 1:
            stands_out = relative([worst]) > 2 * relative([first])
            most = f" Worst of all, {worst.name} {_differs(worst)}." if stands_out else ""
            yield f"    In all, {len(faults)} of {len(step.gaps(kind))} {_COLUMNS[kind]} differ.{most}"
    if step.rates_differ:
        yield "  The learning rate differs."
    if drifted := step.drifted:
        others = f", and {plural(len(drifted) - 1, 'other weight')}" * (len(drifted) > 1)
        yield f"  The ranks hold different values of {drifted[0]}{others}."


def _differs(gap: Gap) -> str:
    if math.isinf(gap.distance):
        return "differs in shape, or is NaN or infinite in only one run"
    return f"differs by {100 * gap.distance / gap.size:.3g}%" if gap.size else "is zero on one rank only"


def _wrap(text: str) -> str:
    return textwrap.fill(text, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)

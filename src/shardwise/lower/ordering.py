"""When collectives start, and when tensors are freed."""

from collections.abc import Iterator
from dataclasses import replace

from shardwise.layout import Move as Kind
from shardwise.lower.program import Compute, Instruction, Move, Wait

_BACKGROUND = (Kind.ALL_GATHER, Kind.ALL_REDUCE, Kind.REDUCE_SCATTER)


def started_early(instructions: list[Instruction], slots: Iterator[int]) -> list[Instruction]:
    """Starts each collective before the last matrix product that it does not depend on.

    That hides it behind the product. Going further would hold its result longer than the planner counted.
    Every rank of a stage has the same instructions, so the order of the collectives stays the same on all.
    """
    out: list[Instruction] = []
    for each in instructions:
        move = each.action
        if not (
            isinstance(move, Move)
            and any(step.move in _BACKGROUND for step in move.steps)
            and (found := _earlier_place(out, each.operands[0]))
        ):
            out.append(each)
            continue
        at, views = found
        start = Instruction(replace(move, early=True), each.operands, (next(slots),))
        passed = [other for other in out[at:] if not any(other is view for view in views)]
        out[at:] = [*views, start, *passed, Instruction(Wait(), start.results, each.results)]
    return out


def _earlier_place(before: list[Instruction], slot: int) -> tuple[int, list[Instruction]] | None:
    """Where the product stands, and the views since then that lead to `slot`."""
    views: list[Instruction] = []
    for at in reversed(range(len(before))):
        action = before[at].action
        if slot in before[at].results:
            if not (isinstance(action, Compute) and action.is_view):
                return None
            views.insert(0, before[at])
            slot = before[at].operands[0]
        elif isinstance(action, Compute) and action.is_heavy:
            return at, views
    return None


def with_frees(passes: list[list[Instruction]]) -> list[list[Instruction]]:
    """Marks each slot's last use, over all the passes of a micro-batch."""
    needed: set[int] = set()

    def marked(each: Instruction) -> Instruction:
        unread = tuple(slot for slot in each.results if slot not in needed)
        frees = tuple(slot for slot in dict.fromkeys(each.operands) if slot not in needed)
        needed.update(frees)
        return each._replace(frees=frees, unread=unread)

    backwards = [[marked(each) for each in reversed(instructions)] for instructions in reversed(passes)]
    return [instructions[::-1] for instructions in reversed(backwards)]

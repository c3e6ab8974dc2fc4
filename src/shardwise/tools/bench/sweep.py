"""What to measure, from the flags of nccl-tests. What cannot work is refused before any rank starts."""

from dataclasses import dataclass
from typing import Self

from shardwise._utils.units import format_bytes
from shardwise.errors import UsageError

COLLECTIVES = (
    *("all_reduce", "reduce_scatter", "all_gather", "all_to_all"),
    *("broadcast", "reduce", "scatter", "gather", "sendrecv"),
)
OPS = ("sum", "prod", "min", "max", "avg")
DATATYPES = {
    **{name: name for name in ("int8", "uint8", "int32", "int64", "bfloat16")},
    "half": "float16",
    "float": "float32",
    "double": "float64",
}
"""From the names of nccl-tests to torch's."""

_SMALLEST, _LARGEST = 8, 64 << 20
_MOST_SIZES = 10_000
_COPIES = 3  # The input, the output, and as much again for a backend to stage them.


@dataclass(frozen=True)
class Sweep:
    collectives: tuple[str, ...]
    sizes: tuple[int, ...]
    datatypes: tuple[str, ...]
    ops: tuple[str, ...]
    root: int | None
    """None: each rank in turn."""
    iters: int
    warmup_iters: int
    checks: int
    alloc: bool

    @classmethod
    def from_flags(
        cls,
        *,
        collectives: tuple[str, ...],
        minbytes: int | None,
        maxbytes: int | None,
        stepfactor: int | None,
        stepbytes: int | None,
        iters: int,
        warmup_iters: int,
        op: str,
        datatype: str,
        root: str,
        check: int,
        alloc: bool,
    ) -> Self:
        if root != "all" and not root.isdecimal():
            raise UsageError(f"--root {root} is not a rank. Give a number from 0, or 'all'.")
        smallest = minbytes or min(_SMALLEST, maxbytes or _SMALLEST)
        return cls(
            collectives=COLLECTIVES if "all" in collectives else collectives or COLLECTIVES[:1],
            sizes=_sizes(smallest, maxbytes or max(smallest, _LARGEST), stepfactor, stepbytes),
            datatypes=tuple(ours for ours, torchs in DATATYPES.items() if datatype in (ours, torchs, "all")),
            ops=OPS if op == "all" else (op,),
            root=None if root == "all" else int(root),
            iters=iters,
            warmup_iters=warmup_iters,
            checks=check,
            alloc=alloc,
        )

    def check_ranks(self, ranks: int) -> None:
        if self.root is not None and self.root >= ranks:
            raise UsageError(f"--root {self.root} is not one of the {ranks} ranks. Use 0 to {ranks - 1}.")

    def check_memory(self, per_rank: int) -> None:
        if (largest := self.sizes[-1]) * _COPIES > per_rank:
            raise UsageError(
                f"A message of {format_bytes(largest)} needs about {format_bytes(largest * _COPIES)} on "
                f"each rank, and each can have {format_bytes(per_rank)}. "
                f"Keep -b and -e within {per_rank // _COPIES >> 20}M, or use fewer ranks."
            )


def _sizes(smallest: int, largest: int, factor: int | None, step: int | None) -> tuple[int, ...]:
    if smallest > largest:
        raise UsageError(
            f"-b is {format_bytes(smallest)}, above -e, which is {format_bytes(largest)}. "
            "Give the smallest size to -b and the largest to -e."
        )
    if step and factor not in (None, 1):
        raise UsageError("-f multiplies the size and -i adds to it. Give one of the two.")
    if factor == 1:  # To nccl-tests that means fixed steps, of 1M unless -i says otherwise.
        step = step or 1 << 20
    if step:
        if (count := (largest - smallest) // step + 1) > _MOST_SIZES:
            raise UsageError(f"These steps make {count:,} sizes to measure. Use a larger -i, or -f 2.")
        return tuple(range(smallest, largest + 1, step))
    sizes = [smallest]
    while (size := sizes[-1] * (factor or 2)) <= largest:
        sizes.append(size)
    return tuple(sizes)

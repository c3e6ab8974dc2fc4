"""Figures as people read them."""

import math
from collections.abc import Iterable


def duration(seconds: float) -> str:
    """To three figures."""
    if seconds < 1e-9:
        return "0"
    rounded = float(f"{seconds:.3g}")
    value, unit = next(
        (rounded * scale, unit)
        for scale, unit in ((1, "s"), (1e3, "ms"), (1e6, "us"), (1e9, "ns"))
        if rounded * scale >= 1
    )
    return f"{value:,.{max(0, 2 - int(math.log10(value)))}f} {unit}"


def amount(count: int) -> str:
    for scale, unit in ((1e12, "trillion"), (1e9, "billion"), (1e6, "million")):
        if count >= scale:
            return f"{count / scale:,.2f} {unit}"
    return f"{count:,}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def sizes(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def printable(text: str) -> str:
    """A name cannot break a line or steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)

"""Sizes, rates, times and counts, as people write and read them."""

import math
import re
import reprlib
from collections.abc import Iterable, Mapping
from fractions import Fraction

from shardwise.errors import UsageError

# --- Formatting ---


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


# --- Parsing ---

_DECIMAL = {prefix: 1000**power for power, prefix in enumerate(["", *"kmgtp"])}
_PREFIXES = _DECIMAL | {f"{prefix}i": 1024**power for power, prefix in enumerate("kmgtp", 1)}
_BYTES = {"": 1} | {f"{prefix}b": scale for prefix, scale in _PREFIXES.items()}
_BYTE_RATES = (
    {"": 1.0}
    | {f"{prefix}b/s": scale for prefix, scale in _PREFIXES.items()}
    | {f"{prefix}bit/s": scale / 8 for prefix, scale in _PREFIXES.items()}
)
_FLOP_RATES = {"": 1} | {
    f"{prefix}{unit}": scale for prefix, scale in _DECIMAL.items() for unit in ("flop/s", "flops")
}
# Case folding turns the micro sign into a Greek mu.
_TIMES = {"": 1, "s": 1} | {
    f"{prefix}s": Fraction(1, 1000**power) for prefix, power in (("m", 1), ("u", 2), ("μ", 2), ("n", 3))
}
# A comma is left out on purpose: "1,500" is one and a half in much of the world.
_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*([^\d\s]*)", re.IGNORECASE)
_LONGEST = 64
_LARGEST = 1e21


def parse_bytes(size: str | float) -> int:
    """A number of bytes. `GB` is 10⁹ and `GiB` is 2³⁰."""
    count = _quantity(size, _BYTES, 'a size, such as "80GB" or "80 GiB"')
    if count < 1:
        raise UsageError(f"A size must be at least one byte, not {size!r}.")
    return int(count)


def parse_bandwidth(rate: str | float) -> float:
    """Bytes per second. Networks are sold in bits, so here `Gb/s` and `Gbps` are an eighth of `GB/s`."""
    if isinstance(rate, str):
        if re.search(r"[mgt]i?b(?i:/s|ps)\s*$", rate):
            raise UsageError(f'{brief(rate)} may be bits or bytes. Write "GB/s" or "Gbit/s".')
        rate = re.sub(r"B(?i:ps)\s*$", "B/s", re.sub(r"b(?i:/s|ps)\s*$", "bit/s", rate))
    return float(_quantity(rate, _BYTE_RATES, 'a bandwidth, such as "50 GB/s" or "400 Gbit/s"'))


def parse_flops(rate: str | float) -> float:
    return float(_quantity(rate, _FLOP_RATES, 'a rate of arithmetic, such as "989 TFLOP/s"'))


def parse_seconds(time: str | float) -> float:
    return float(_quantity(time, _TIMES, 'a time, such as "5 us"'))


def _quantity(value: object, units: Mapping[str, float | Fraction], wanted: str) -> Fraction:
    number: float | Fraction | None = None
    if isinstance(value, int | float) and not isinstance(value, bool):
        number = value
    elif isinstance(value, str) and len(value) <= _LONGEST:
        match = _QUANTITY.fullmatch(value.strip())
        if match and (unit := match[2].casefold()) in units:
            number = Fraction(match[1]) * Fraction(units[unit])
    if number is None:
        raise UsageError(f"{brief(value)} is not {wanted}.")
    if not 0 <= number <= _LARGEST:
        raise UsageError(f"{brief(value)} is out of range for {wanted}.")
    return Fraction(number)


def brief(value: object) -> str:
    """A user's value for a message, however large it is."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a huge number"


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:,.1f}".removesuffix(".0") + f" {unit}" if size < 100 else f"{size:,.0f} {unit}"

"""Parses users' JSON and TOML, and checks it against a schema with msgspec.

A fault is a UsageError that names the field. Callers add the file with `naming`.
"""

import contextlib
import enum
import json
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec

from shardwise._utils.files import shortened
from shardwise._utils.units import brief
from shardwise._utils.wording import did_you_mean
from shardwise.errors import ShardwiseError, UsageError

T = TypeVar("T")


@contextlib.contextmanager
def naming(place: str, error: type[ShardwiseError] = UsageError) -> Iterator[None]:
    """Raises a UsageError again as `error`, with the file or field that it is about in front."""
    try:
        yield
    except UsageError as cause:
        raise error(f"{place}: {cause}") from None


# --- Parsing ---

_MOST_DOTS = 200


def parse_json(text: str, remedy: str = "", *, last_key_wins: bool = False) -> Any:
    """A repeated key is refused, unless the file is another library's, for which the last wins."""
    hook = None if last_key_wins else _unique_keys
    return _parse(lambda: json.loads(text, object_pairs_hook=hook), text, "JSON", remedy)


def parse_toml(text: str, remedy: str = "") -> Any:
    # The parser takes quadratic time over a key with thousands of dots.
    if any(line.count(".") > _MOST_DOTS for line in text.split("\n")):
        raise UsageError(f"It is nested too deeply: a line has more than {_MOST_DOTS} dots.")
    return _parse(lambda: tomllib.loads(text), text, "TOML", remedy)


def _parse(parser: Callable[[], Any], text: str, language: str, remedy: str) -> Any:
    try:
        if text.strip():
            return parser()
        problem = "empty"
    except RecursionError:
        problem = "nested too deeply"
    except ValueError as error:
        problem = f"not valid {language}: {shortened(str(error))}"
    raise UsageError(f"It is {problem}. {remedy}".rstrip())


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {brief(key)} appears twice")
    return table


# --- Checking ---

_LONGEST_KEY = 40
_CAUSE_AND_PATH = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$\.?([^`]*)`)?", re.DOTALL)


Natural = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1, description="a whole number from 0 up")]


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table in a file. An unknown key is refused, since ignoring it could run a different plan."""


def within(least: float, most: float) -> msgspec.Meta:
    """Bounds for an annotated number, with the words for one outside them. Two ints ask for a whole one."""
    whole = "whole " * (isinstance(least, int) and isinstance(most, int))
    return msgspec.Meta(ge=least, le=most, description=f"a {whole}number from {least:,} to {most:,}")


def convert(value: Any, kind: type[T], remedy: str) -> T:
    """Parsed JSON or TOML as a `kind`. `remedy` is for faults that have none of their own."""
    try:
        # Tools that hold every number as a float write 2 as 2.0, which the strict mode refuses.
        return msgspec.convert(value, kind, strict=False)
    except UnicodeEncodeError as error:  # JSON can spell half of a surrogate pair.
        raise UsageError(f"{brief(error.object)} is not valid text. Correct it.") from None
    except msgspec.ValidationError as error:
        raise UsageError(_explain(str(error), value, kind, remedy)) from None


def _explain(message: str, value: Any, kind: Any, remedy: str) -> str:
    """msgspec gives a cause and a path. Following the path finds the value, and what would be right there."""
    match = _CAUSE_AND_PATH.fullmatch(message)
    assert match
    cause, path, prefix = match[1], match[2] or "", ""
    for step in (*path.split("."), ""):
        if not (is_record(kind) and isinstance(value, dict)):
            break
        fields = {field.name: field for field in msgspec.structs.fields(kind)}
        if unknown := [str(key)[:_LONGEST_KEY] for key in value if key not in fields]:
            hint = did_you_mean(unknown[0].lower(), fields) or f"The keys here are {', '.join(fields)}."
            return f"Unknown key {prefix + unknown[0]!r}. {hint}"
        if missing := [prefix + key for key, field in fields.items() if field.required and key not in value]:
            return f"No value for {', '.join(missing)}. {remedy}"
        if step not in fields:  # The fault is in an item of a list or a mapping.
            return f"{path}: {cause}. {remedy}"
        value, kind, prefix = value[step], fields[step].type, f"{prefix}{step}."
        if type(None) in get_args(kind):
            kind = get_args(kind)[0]
    problem = f"{brief(value)} is not {wanted}." if (wanted := _wanted(kind)) else f"{cause}. {remedy}"
    return f"{path}: {problem}" if path else problem


def is_record(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Record)


def _wanted(kind: Any) -> str | None:
    if is_record(kind):
        return "a table of keys and values"
    if get_origin(kind) is Literal or isinstance(kind, enum.EnumType):
        return f"one of {', '.join(get_args(kind) or kind)}"
    if get_origin(kind) is Annotated:
        description: str | None = get_args(kind)[1].description
        return description
    return "true or false" if kind is bool else None

"""Cluster files, in TOML or JSON."""

import contextlib
import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardwise._files import unique_keys, write_whole
from shardwise.cost.cluster import Cluster
from shardwise.cost.presets import PRESETS
from shardwise.cost.schema import from_table
from shardwise.cost.units import brief, format_bytes
from shardwise.errors import UsageError

_LARGEST = 64 << 10
_LONGEST_STEM = 60
_MOST_DOTS = 200
_BARE_UNIT = re.compile(r"[=:] *[\d.]+ *(?![eE][-+\d])[^\W\d_]")


def read_cluster(path: Path) -> Cluster:
    try:
        return _cluster(_table(_text(path), path.suffix.lower()), path.stem[:_LONGEST_STEM])
    except UsageError as error:
        raise UsageError(f"Cluster file {path}: {error}") from None


def write_cluster(cluster: Cluster, path: Path) -> None:
    """As TOML if the name ends so, and otherwise as JSON."""
    table = cluster.to_json()
    text = "\n".join(_toml(table)) if path.suffix.lower() == ".toml" else json.dumps(table, indent=2)
    write_whole(text + "\n", path)


def _toml(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """JSON spells numbers, flags and printable names as TOML does."""
    inner = {key: value for key, value in table.items() if isinstance(value, Mapping)}
    yield from (f"{key} = {json.dumps(table[key], ensure_ascii=False)}" for key in table if key not in inner)
    for key, value in inner.items():
        yield f"\n[{prefix}{key}]"
        yield from _toml(value, f"{prefix}{key}.")


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise UsageError(f"{error.strerror}.") from None
    if len(data) > _LARGEST:
        raise UsageError(f"It is larger than the limit of {format_bytes(_LARGEST)}.")
    # JSON's detector knows byte-order marks, and UTF-16 without one. The other is Windows' "ANSI".
    for encoding in (json.detect_encoding(data), "cp1252"):
        with contextlib.suppress(UnicodeDecodeError):
            return re.sub("\r\n?", "\n", data.decode(encoding)).replace("\N{NO-BREAK SPACE}", " ")
    raise UsageError("It is not text. Save it as UTF-8.")


def _table(text: str, suffix: str) -> dict[str, Any]:
    if not text.strip():
        raise UsageError("It is empty.")
    # The TOML parser takes quadratic time over a key with thousands of dots.
    if any(line.count(".") > _MOST_DOTS for line in text.split("\n")):
        raise UsageError(f"It is nested too deeply: a line has more than {_MOST_DOTS} dots.")
    is_json = suffix == ".json" or text.lstrip().startswith("{")
    try:
        table = json.loads(text, object_pairs_hook=unique_keys) if is_json else tomllib.loads(text)
    except RecursionError:
        raise UsageError("It is nested too deeply.") from None
    except ValueError as error:
        hint = ' A value with a unit needs quotes, as in "80GB".' if _BARE_UNIT.search(text) else ""
        raise UsageError(f"It is not valid {'JSON' if is_json else 'TOML'}: {error}.{hint}") from None
    if not isinstance(table, dict):
        raise UsageError(f"It must hold keys and values, not {brief(table)}.")
    return table


def _cluster(table: Mapping[str, Any], name: str) -> Cluster:
    figures = {"name": name, **table}
    if (preset := figures.pop("preset", None)) is None:
        return from_table(Cluster, figures)
    if not isinstance(preset, str) or preset.lower() not in PRESETS:
        raise UsageError(f"preset: {brief(preset)} is not one of {', '.join(PRESETS)}.")
    return from_table(Cluster, figures, PRESETS[preset.lower()])

"""Clusters that are written down: the presets, and cluster files in TOML or JSON."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardwise._utils.files import read_user_file, shortened, unique_keys, write_whole
from shardwise._utils.units import brief
from shardwise.cost.cluster import (
    Cluster,
    Efficiencies,
    Kernels,
    Link,
    Peaks,
    Processor,
    Slowdown,
    from_table,
)
from shardwise.errors import UsageError

# --- Presets ---

GIGA, TERA, MICRO = 1e9, 1e12, 1e-6


def _server(name: str, memory: int, flops: Peaks, hbm: float, nvlink: float, card: float) -> Cluster:
    """NVIDIA's eight-GPU servers, with one InfiniBand card for each GPU. docs/costs.md has the sources."""
    # By default torch runs fp32 convolutions, but not products, in TF32: at half the rate of bf16.
    full = Kernels(convolution=Slowdown(arithmetic=round(flops.fp32 / (flops.bf16 / 2), 3)))
    return Cluster(
        name=name,
        device="cuda",
        memory=memory,
        devices_per_node=8,
        compute=Processor(flops, hbm, launch=7 * MICRO, efficiency=0.7, full=full),
        link=Link("NVLink", nvlink, 0.6 * MICRO, 6.6 * MICRO, Efficiencies(*[0.8] * 5)),
        network=Link("network", 8 * card, 2.7 * MICRO, 6.6 * MICRO, Efficiencies(*[0.9] * 5)),
    )


def _peaks(fp64: float, fp32: float, half: float) -> Peaks:
    return Peaks(fp64 * TERA, fp32 * TERA, half * TERA, half * TERA)


PRESETS = {
    "a100": _server("a100", 80 << 30, _peaks(19.5, 19.5, 312), 2.0 * TERA, 300 * GIGA, 25 * GIGA),
    "h100": _server("h100", 80 << 30, _peaks(67, 67, 989), 3.35 * TERA, 450 * GIGA, 50 * GIGA),
    "b200": _server("b200", 180 * 10**9, _peaks(37, 75, 2250), 7.7 * TERA, 900 * GIGA, 50 * GIGA),
}


# --- Cluster files ---

_LARGEST_FILE_BYTES = 64 << 10
_LONGEST_STEM = 60
_MOST_DOTS = 200
_BARE_UNIT = re.compile(r"[=:] *[\d.]+ *(?![eE][-+\d])[^\W\d_]")


def read_cluster(path: Path) -> Cluster:
    text = read_user_file(path, "cluster file", _LARGEST_FILE_BYTES).replace("\N{NO-BREAK SPACE}", " ")
    try:
        return _cluster_from_table(_parse_table(text, path.suffix.lower()), path.stem[:_LONGEST_STEM])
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


def _parse_table(text: str, suffix: str) -> dict[str, Any]:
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
        kind = "JSON" if is_json else "TOML"
        raise UsageError(f"It is not valid {kind}: {shortened(str(error))}.{hint}") from None
    if not isinstance(table, dict):
        raise UsageError(f"It must hold keys and values, not {brief(table)}.")
    return table


def _cluster_from_table(table: Mapping[str, Any], name: str) -> Cluster:
    figures = {"name": name, **table}
    if (preset := figures.pop("preset", None)) is None:
        return from_table(Cluster, figures)
    if not isinstance(preset, str) or preset.lower() not in PRESETS:
        raise UsageError(f"preset: {brief(preset)} is not one of {', '.join(PRESETS)}.")
    return from_table(Cluster, figures, PRESETS[preset.lower()])

"""Findings that take no more than a look."""

import importlib.metadata
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from shardwise.cli.checkup.finding import Finding, Status
from shardwise.comm.cores import usable_cores
from shardwise.cost.host import available_memory, total_memory
from shardwise.cost.units import format_bytes

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_REQUIREMENT = re.compile(r"([\w.-]+).*;.*extra == ['\"]([\w.-]+)['\"].*")


def basics() -> Iterator[Finding]:
    yield installation()
    system = f"{platform.system()} {platform.machine()}"
    yield Finding("python", Status.OK, f"{platform.python_version()} on {system}, {sys.executable}")
    yield Finding("cores", Status.OK, f"{usable_cores()} usable of {os.cpu_count()}")
    available, total = format_bytes(available_memory()), format_bytes(total_memory())
    yield Finding("memory", Status.OK, f"{available} available of {total}")
    yield huge_pages()


def installation() -> Finding:
    try:
        return Finding("shardwise", Status.OK, importlib.metadata.version("shardwise"))
    except importlib.metadata.PackageNotFoundError:
        detail = f"runs from {Path(__file__).parents[2]}, but is not installed"
        remedy = "So its extras go unchecked. In its clone, run: pip install ."
        return Finding("shardwise", Status.MISSING, detail, remedy)


def huge_pages(setting: Path = _HUGE_PAGES) -> Finding:
    mode = re.search(r"\[(\w+)\]", setting.read_text()) if setting.exists() else None
    if mode is None:
        return Finding("huge pages", Status.MISSING, "this system has none, so steps on the CPU are slower")
    if mode[1] == "never":
        remedy = f"Run: echo madvise | sudo tee {setting}"
        return Finding("huge pages", Status.MISSING, "turned off, so steps on the CPU are slower", remedy)
    return Finding("huge pages", Status.OK, f"transparent, {mode[1]}")


def extras() -> Iterator[Finding]:
    """Read from the package's metadata, so that a new extra needs no line here."""
    if installation().status is not Status.OK:
        return
    packages: dict[str, list[str]] = {}
    for requirement in importlib.metadata.requires("shardwise") or ():
        if (match := _REQUIREMENT.fullmatch(requirement)) and match[2] != "dev":
            packages.setdefault(match[2], []).append(match[1])
    for extra, names in packages.items():
        yield check_extra(extra, names)


def check_extra(extra: str, packages: list[str]) -> Finding:
    try:
        versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
    except importlib.metadata.PackageNotFoundError as error:
        remedy = f"Run: pip install {' '.join(packages)}"
        return Finding(f"extra {extra}", Status.MISSING, f"{error.name} is not installed", remedy)
    return Finding(f"extra {extra}", Status.OK, ", ".join(versions))

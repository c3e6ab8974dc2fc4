"""Findings that take no more than a look."""

import importlib.metadata
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from shardwise._requirements import EXTRAS, install_line
from shardwise.cli.checkup.finding import Finding, Status
from shardwise.comm.cores import usable_cores
from shardwise.cost.host import available_memory, total_memory
from shardwise.cost.units import format_bytes

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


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
        remedy = "In its clone, run: pip install ."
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
    return map(check_extra, EXTRAS)


def check_extra(extra: str) -> Finding:
    subject, remedy, found = f"extra {extra}", f"Run: {install_line(extra)}", []
    for name, oldest in EXTRAS[extra].items():
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            return Finding(subject, Status.MISSING, f"{name} is not installed", remedy)
        if _numbers(version) < _numbers(oldest):
            return Finding(subject, Status.MISSING, f"{name} {version} is older than {oldest}", remedy)
        found.append(f"{name} {version}")
    return Finding(subject, Status.OK, ", ".join(found))


def _numbers(version: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", version)]

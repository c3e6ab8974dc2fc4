"""The lines of the report that need no other process."""

import importlib.metadata
import os
import platform
import re
import sys
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import click

from shardwise._utils.host import available_memory, total_memory, usable_cores
from shardwise._utils.units import format_bytes
from shardwise._utils.wording import EXTRAS, install_line

# --- One line of the report ---


class Status(Enum):
    OK = "green"
    MISSING = "yellow"
    """Optional, and not here."""
    BROKEN = "red"
    """Here, or needed, and not working."""


class Finding(NamedTuple):
    subject: str
    status: Status
    detail: str
    remedy: str = ""


def show(finding: Finding) -> None:
    """Lines are never wrapped, so that a command in them can be copied. Click drops colour in a pipe."""
    status = click.style(f"{finding.status.name.lower():<8}", fg=finding.status.value)
    click.echo(f"{status} {finding.subject:<14} {finding.detail}")
    if finding.remedy:
        click.echo(f"{'':<23} {finding.remedy}")


# --- Checks of the host and of the installed packages ---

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

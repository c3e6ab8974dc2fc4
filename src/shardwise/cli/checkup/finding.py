"""One line of the report."""

from enum import Enum
from typing import NamedTuple

import click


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

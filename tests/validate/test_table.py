"""Every built-in rule, on all its samples."""

import re
from pathlib import Path
from typing import get_args

import pytest

from shardwise.validate import Status, check, select
from shardwise.validate.claims import Omission
from shardwise.validate.samples import NEEDS_GPU

MANUAL = Path(__file__).parents[2] / "docs" / "internals" / "rules.md"


def checked(operators):
    reports = {op: check(op) for op in operators}
    assert {r.operator: r.incorrect[0] for r in reports.values() if r.incorrect} == {}
    assert [(r.operator, each) for r in reports.values() for each in r.missing if each.kind is None] == []
    assert [r.operator for r in reports.values() if r.status is Status.NOT_RUN] == []
    return reports


@pytest.mark.slow
def test_a_sample_of_the_rules():
    assert len(checked(select()[::20])) >= 20


@pytest.mark.full
@pytest.mark.timeout(900)
def test_no_rule_is_incorrect_and_nothing_missing_goes_unexplained():
    reports = checked(select())
    assert {op for op, r in reports.items() if r.status is Status.STAND_IN} == NEEDS_GPU
    assert sum(r.status is Status.VALIDATED for r in reports.values()) >= 400
    assert {each.kind for r in reports.values() for each in r.missing} == set(get_args(Omission))


def test_the_manual_explains_each_kind_of_missing_combination():
    section = MANUAL.read_text(encoding="utf-8").partition("### Missing combinations")[2].partition("\n#")[0]
    assert tuple(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)) == get_args(Omission)

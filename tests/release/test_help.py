"""`--help` answers at once. tests/cli/test_help.py holds what it says."""

import os

import pytest

from tests.cli.commands import shardwise


@pytest.mark.parametrize("command", ["", "rules check"])
def test_help_is_plain_and_takes_under_half_a_second(command):
    """In processor time, and at the best of three, so that neither a busy machine nor compiling counts."""
    seconds = []
    for _ in range(3):
        before = os.times()
        result = shardwise(*command.split(), "--help")
        after = os.times()
        seconds.append(
            after.children_user + after.children_system - before.children_user - before.children_system
        )
    assert result.returncode == 0
    assert f"shardwise {command}" in result.stdout.partition("Examples:")[2]
    assert "\x1b" not in result.stdout
    assert 0 < min(seconds) < 0.5

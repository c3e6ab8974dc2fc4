"""Real launchers lose and gain ranks, and the training ends as one plain process's does."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch

from tests.checkpoint.legs import Course, assert_matches, oracle
from tests.checkpoint.survivor import PHASES
from tests.netns import network

ROOT = Path(__file__).parents[2]
VARIABLES = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
SCRIPT = str(Path(__file__).with_name("survivor.py"))


def assert_unbroken(shell, steps):
    result = torch.load(shell.folder / "result.pt")
    assert_matches(result, oracle(Course(), steps))
    return result


@pytest.mark.full
@pytest.mark.timeout(900)
def test_ranks_are_killed_at_random_moments(shell):
    kills = int(os.environ.get("SHARDWISE_TEST_KILLS", len(PHASES)))
    steps = 2 * kills + 2  # More than the doomed rounds can take between them.
    job = shell.start("-n", "2", "--max-restarts", str(kills), SCRIPT, str(steps), str(kills), **VARIABLES)
    outcome = job.finish(timeout=800)

    assert outcome.status == 0, outcome.err
    assert outcome.err.count("was killed by SIGKILL") == kills
    assert "damaged" not in outcome.err
    resumed_at = [json.loads(line)["step"] for line in outcome.out.splitlines()]
    assert resumed_at == sorted(resumed_at)
    assert resumed_at[-1] > 0
    assert_unbroken(shell, steps)
    assert len(os.listdir(shell.folder / "ckpt")) == 2


class Fleet:
    """Launchers of one rank each, which the test holds at a step while it changes the hosts."""

    def __init__(self, shell, hosts, strategy, steps):
        self.shell, self.hosts, self.strategy, self.steps = shell, hosts, strategy, steps
        self.allow(0)

    def allow(self, step):
        (self.shell.folder / "allowed").write_text(str(step))

    def start(self, index):
        quick = "last_call_timeout=1,keep_alive_interval=2"
        flags = ["-n", "1", "--nnodes", "2:3", "--rdzv-endpoint", self.hosts[0].address, "--rdzv-conf", quick]
        arguments = (*flags, "--backend", "gloo", "--strategy", self.strategy, SCRIPT, str(self.steps))
        return self.shell.start(*arguments, prefix=self.hosts[index].prefix, **VARIABLES)

    def advance(self, first, step):
        self.allow(step)
        while json.loads(first.read(1)[0]) != {"done": step}:
            pass

    def wait_for_save(self, number):
        """One in the background may end any time after its step."""
        deadline = time.monotonic() + 120
        while not (self.shell.folder / "ckpt" / f"save-{number:06}/manifest.json").exists():
            assert time.monotonic() < deadline, f"Save {number} was never committed."
            time.sleep(0.05)


@pytest.mark.full
@pytest.mark.parametrize(("number", "strategy"), [(signal.SIGTERM, "auto"), (signal.SIGKILL, "zero3")])
def test_a_job_grows_from_two_hosts_to_three_and_shrinks_again(shell, number, strategy):
    with network(3) as hosts:
        fleet = Fleet(shell, hosts, strategy, steps=11)
        first, second = fleet.start(0), fleet.start(1)
        assert json.loads(first.read(1)[0]) == {"world": 2, "step": 0}
        fleet.advance(first, 3)

        third = fleet.start(2)
        assert json.loads(first.read(1)[0]) == {"world": 3, "step": 3}
        fleet.advance(first, 6)
        fleet.wait_for_save(2)  # The first was at step 3, to grow. This one is at step 4.

        # A host that is warned loses nothing. One that is not, the steps since the last save.
        for process in reversed(second.family()) if number == signal.SIGKILL else [second.process]:
            process.send_signal(number)
        resumed_at = 6 if number == signal.SIGTERM else 4
        assert json.loads(first.read(1)[0]) == {"world": 2, "step": resumed_at}
        fleet.allow(11)
        outcomes = [first.finish(), third.finish()]
        if number == signal.SIGTERM:
            assert second.finish().status == 128 + signal.SIGTERM

    assert [outcome.status for outcome in outcomes] == [0, 0]
    assert ("restart 1 of 3" in outcomes[0].err) == (number == signal.SIGKILL)
    assert assert_unbroken(shell, 11)["sizes"] == [2] * 3 + [3] * (resumed_at - 3) + [2] * (11 - resumed_at)

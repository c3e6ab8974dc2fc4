"""Rounds after the first: what restarts a job, what ends it, and what the ranks are given time for."""

import signal
from collections.abc import Iterator

import pytest

from tests.launch.jobs import Shell
from tests.netns import Host, network

pytestmark = pytest.mark.slow

FAILS_TWICE = """
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    print(attempt, rank)
    mark(f"up {attempt} {rank}")
    wait_for(f"up {attempt} 0", f"up {attempt} 1")
    if attempt < 2:
        if rank == attempt:
            raise ValueError(f"attempt {attempt}")
        time.sleep(600)
"""

SAVES_SLOWLY = """
    signal.signal(signal.SIGTERM, lambda *_: mark(f"stop {os.getpid()}"))
    child = subprocess.Popen(["sleep", "600"])  # As a DataLoader's worker.
    print("up", os.environ["WORLD_SIZE"])
    wait_for(f"stop {os.getpid()}")
    time.sleep(float(sys.argv[1]))
    print("saved", child.poll())
"""


@pytest.fixture(scope="module")
def hosts() -> Iterator[list[Host]]:
    with network(2) as hosts:
        yield hosts


def test_restarts_run_out_and_leave_nothing_of_the_round_before(shell: Shell) -> None:
    script = shell.script("""
        import psutil
        if os.path.exists("orphan"):
            pid = int(open("orphan").read())
            print(not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")
            sys.exit(7)
        open("orphan", "w").write(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
        raise ValueError("first")
    """)

    outcome = shell.run("-n", "1", "--max-restarts", "1", script)

    assert (outcome.status, outcome.out) == (7, "True\n")
    assert outcome.err.endswith(
        "ValueError: first\nStarting the ranks again: restart 1 of 1.\nRank 0 exited with status 7.\n"
    )


def test_numbered_hosts_restart_together_twice(shell: Shell, hosts: list[Host]) -> None:
    script = shell.script(FAILS_TWICE)
    flags = ["-n", "1", "--nnodes", "2", "--max-restarts", "2", "--master-addr", hosts[0].address]
    jobs = [shell.start(*flags, "--node-rank", str(n), script, prefix=hosts[n].prefix) for n in range(2)]

    for rank, job in enumerate(jobs):
        outcome = job.finish()
        assert (outcome.status, outcome.out) == (0, f"0 {rank}\n1 {rank}\n2 {rank}\n")
        assert outcome.err.endswith("ValueError: attempt 1\nStarting the ranks again: restart 2 of 2.\n")


def test_the_grace_period_has_an_end(shell: Shell) -> None:
    job = shell.start("-n", "1", "--grace", "0.5", shell.script(SAVES_SLOWLY), "20")
    job.read(1)

    job.process.terminate()
    outcome = job.finish()

    assert (outcome.status, outcome.out) == (128 + signal.SIGTERM, "")
    assert outcome.err == "Killing the ranks, which are still running 0.5 s after the signal.\n"


@pytest.mark.full
def test_all_hosts_get_their_grace_when_the_one_with_the_rendezvous_goes(
    shell: Shell, hosts: list[Host]
) -> None:
    flags = [
        "-n",
        "1",
        "--nnodes",
        "1:2",
        "--rdzv-endpoint",
        hosts[0].address,
        "--rdzv-conf",
        "last_call_timeout=1",
    ]
    script = shell.script(SAVES_SLOWLY)
    first = shell.start(*flags, script, "0", prefix=hosts[0].prefix)
    assert first.read(1) == ["up 1"]
    second = shell.start(*flags, script, "3", prefix=hosts[1].prefix)
    assert first.read(2) == ["saved None", "up 2"]
    assert second.read(1) == ["up 2"]

    first.process.terminate()

    assert first.finish().status == 128 + signal.SIGTERM
    outcome = second.finish()
    assert (outcome.status, outcome.out) == (1, "saved None\n")
    assert "The job cannot start again, since the rendezvous" in outcome.err


@pytest.mark.full
def test_a_host_that_joins_after_a_restart_shares_the_count(shell: Shell, hosts: list[Host]) -> None:
    script = shell.script("""
        count, size = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["WORLD_SIZE"]
        if count == "0":
            sys.exit(5)
        print(count, size)
        time.sleep(600 if size == "1" else 0)
    """)
    flags = ["-n", "1", "--nnodes", "1:2", "--rdzv-endpoint", hosts[0].address]
    flags += ["--rdzv-conf", "last_call_timeout=1", script]
    first = shell.start(*flags, prefix=hosts[0].prefix)
    assert first.read(1) == ["1 1"]

    second = shell.start(*flags, prefix=hosts[1].prefix)

    assert [(each.status, each.out) for each in (first.finish(), second.finish())] == [(0, "1 2\n")] * 2

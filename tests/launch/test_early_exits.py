"""A rank that exits with status 0 before it joins is named, long before the others' timeout."""

import os
import time

import pytest

import shardwise as sw
from tests.launch.jobs import Outcome, Shell, needs_mpi
from tests.netns import network

pytestmark = pytest.mark.slow

# The timeout is longer than the test's own. A rank that stays connects only once the other has gone.
LEAVING = """
    if rank == int(sys.argv[1]):
        mark("gone")
        sys.exit(0)
    import shardwise as sw
    wait_for("gone")
    sw.connect(timeout=3600)
"""


def assert_names(outcome: Outcome, rank: int) -> None:
    assert outcome.status == 1
    assert f"waited for rank {rank}, which exited with status 0 before it called sw.distribute" in outcome.err


@pytest.mark.parametrize("backend", ["shm", pytest.param("mpi", marks=needs_mpi)])
def test_on_one_host(shell: Shell, backend: str) -> None:
    outcome = shell.run("-n", "2", "--backend", backend, shell.script(LEAVING), "1")

    assert_names(outcome, 1)
    assert len(outcome.err.splitlines()) == 1


def test_rank_0_on_another_host(shell: Shell) -> None:
    script = shell.script(LEAVING)
    with network(2) as hosts:
        flags = ["--nnodes=2", "-n1", "--master-addr", hosts[0].address]
        jobs = [
            shell.start(*flags, f"--node-rank={n}", script, "0", prefix=hosts[n].prefix) for n in range(2)
        ]
        for job in jobs:
            assert_names(job.finish(), 0)


@needs_mpi
def test_on_a_host_that_only_mpirun_reaches(shell: Shell) -> None:
    with network(2) as (here, there):
        (shell.folder / "hosts").write_text(f"{here.address} slots=1\n{there.address} slots=1\n")
        job = shell.start(
            *("--backend", "mpi", "--hostfile", "hosts", shell.script(LEAVING), "1"),
            prefix=here.prefix,
            PRTE_MCA_plm_ssh_agent=str(shell.login_to(there)),
            GLOO_SOCKET_IFNAME="eth0",
        )
        assert_names(job.finish(), 1)


@pytest.mark.parametrize("backend", ["shm", pytest.param("mpi", marks=needs_mpi)])
def test_ranks_that_never_meet_may_end_at_different_times(shell: Shell, backend: str) -> None:
    """The last goes on as a job of its own."""
    script = shell.script("""
        if rank == 1:
            mark("gone")
            sys.exit(0)
        wait_for("gone")
        os.environ.update(RANK="0", WORLD_SIZE="1")
        import shardwise as sw
        time.sleep(1)
        print(sw.connect("gloo").world_size)
    """)

    assert shell.run("-n", "2", "--backend", backend, script) == Outcome(0, "1\n", "")


class LeavesWhenUnpickled:
    """Like a module that ends the process as it is imported, which is before `spawn` connects."""

    def __reduce__(self):
        return exec, ("import os\nif os.environ['RANK'] == '1': os._exit(0)",)


def test_under_spawn() -> None:
    leaves, started = LeavesWhenUnpickled(), time.monotonic()

    with pytest.raises(sw.RankLost, match="rank 1 exited with status 0"):
        sw.spawn(lambda comm: (leaves, os.getpid()), 2, "shm", timeout=150)

    assert time.monotonic() - started < 150

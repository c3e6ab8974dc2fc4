"""`--backend threads`."""

import pytest

from tests.launch.jobs import Shell


@pytest.mark.slow
def test_ranks_share_a_process_but_not_their_globals_and_one_can_fail(shell: Shell) -> None:
    script = shell.script("""
        import shardwise as sw
        comm = sw.connect()
        mine = comm.rank
        comm.barrier()
        sys.stdout.write(f"{mine} {__name__} {sys.argv[1]} {os.getpid()}\\n")
        comm.barrier()
        if mine == 2:
            raise ValueError("bad batch")
        comm.barrier()
    """)

    outcome = shell.run("-n", "3", "--backend", "threads", script, "--flag")

    assert outcome.out, outcome.err
    pid = outcome.out.split()[-1]
    assert sorted(outcome.out.splitlines()) == [f"{rank} __main__ --flag {pid}" for rank in range(3)]
    assert outcome.status == 1
    assert outcome.err.startswith("Rank 2 failed:\nTraceback")
    assert outcome.err.endswith("ValueError: bad batch\n")


@pytest.mark.slow
def test_a_healthy_job_is_silent(shell: Shell) -> None:
    outcome = shell.run("-n", "2", "--backend", "threads", shell.script("sys.exit(0)"))

    assert (outcome.status, outcome.out, outcome.err) == (0, "", "")

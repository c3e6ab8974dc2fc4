"""However the launcher is stopped, `finish` finds no process and no file left."""

import os
import signal

import pytest

from tests.launch.jobs import Shell, needs_mpi

WITH_CHILDREN = """
    subprocess.run("sleep 600 &", shell=True, start_new_session=True)  # An orphan from the start.
    subprocess.Popen(["sleep", "600"])
    import multiprocessing.util
    multiprocessing.util.get_temp_dir()  # As a DataLoader's worker does.
    print("up")
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", pytest.param("mpi", marks=needs_mpi)])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "sigkill"])
def test_nothing_outlives_the_launcher(shell: Shell, backend: str, number: int) -> None:
    job = shell.start("-n", "2", "--backend", backend, shell.script(WITH_CHILDREN))
    job.read(2)

    os.killpg(job.process.pid, number)
    outcome = job.finish()

    assert outcome.status == (-number if number == signal.SIGKILL else 128 + number)
    assert outcome.err == ""


@pytest.mark.slow
def test_sigterm_lets_ranks_save_and_shows_a_save_that_fails(shell: Shell) -> None:
    script = shell.script("""
        signal.signal(signal.SIGTERM, lambda *_: mark(f"stop {rank}"))
        print("up")
        wait_for("stop 0", "stop 1")
        if rank == 1:
            raise OSError("disk full")
        time.sleep(1)
        print("saved")
    """)
    job = shell.start("-n", "2", script)
    job.read(2)

    for process in job.family():  # As Slurm does.
        process.terminate()
    outcome = job.finish()

    assert (outcome.status, outcome.out) == (128 + signal.SIGTERM, "saved\n")
    assert outcome.err.startswith("Rank 1 failed:")
    assert outcome.err.endswith("OSError: disk full\n")


def test_a_second_ctrl_c_does_not_wait(shell: Shell) -> None:
    """The handler may interrupt the script's `print`, and so cannot print itself."""
    script = shell.script("""
        signal.signal(signal.SIGINT, lambda *_: os.write(1, b"not now\\n"))
        print("up")
        time.sleep(600)
    """)
    job = shell.start("-n", "1", script)
    job.read(1)
    job.process.send_signal(signal.SIGINT)
    assert job.read(1) == ["not now"]

    job.process.send_signal(signal.SIGINT)

    job.process.wait(15)  # Half the grace period.
    assert job.finish().status == 128 + signal.SIGINT

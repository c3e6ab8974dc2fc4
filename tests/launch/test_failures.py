"""A failed job shows its root cause, once, and nothing of the launcher."""

import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import shardwise as sw
from shardwise.launch.failures import format_error
from shardwise.layout import chunk
from tests.launch.jobs import Shell


@pytest.mark.slow
def test_the_rank_at_fault_is_shown_and_not_its_peers(shell: Shell) -> None:
    # The peer's Gloo error comes first, since the connection closes while the exception unwinds.
    script = shell.script("""
        import atexit, torch.distributed as dist
        dist.init_process_group("gloo")
        def step():
            raise ValueError("bad batch")
        if rank == 0:
            atexit.register(mark, "peer failed")
            mark("connected")
            dist.barrier()
        wait_for("connected")  # One rank may be through Gloo's handshake while the other is still in it.
        atexit.register(print, "exit handlers ran")
        try:
            step()
        finally:
            dist.destroy_process_group()
            wait_for("peer failed")
    """)

    outcome = shell.run("-n", "2", script)

    assert (outcome.status, outcome.out) == (1, "exit handlers ran\n")
    lines = outcome.err.splitlines()
    assert lines[:2] == ["Rank 1 failed:", "Traceback (most recent call last):"]
    assert lines[-1] == "ValueError: bad batch"
    files = [line.split('"')[1] for line in lines if line.startswith("  File")]
    assert files == [str(shell.folder / script)] * 2


def test_a_killed_rank_is_named_and_nothing_survives(shell: Shell) -> None:
    script = shell.script("""
        from shardwise.errors import RankLost
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "600"], start_new_session=True, env={"PATH": os.defpath})
        print(rank, os.getpid())
        if rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        wait_for("go")
        if rank == 1:
            mark("noticed")
            raise RankLost("rank 2 is gone")
        wait_for("noticed")
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    job = shell.start("-n", "3", script)
    job.read(3)
    shell.touch("go")

    outcome = job.finish()

    assert outcome.status == 128 + signal.SIGKILL
    [line] = outcome.err.splitlines()
    assert line.startswith("Rank 2 was killed by SIGKILL")
    assert "out-of-memory" in line


def test_a_rank_that_leaves_early_is_named_beside_its_peers_error(shell: Shell) -> None:
    script = shell.script("""
        if rank == 0:
            raise RuntimeError("Connection closed by peer [127.0.0.1]:4711")
    """)

    outcome = shell.run("-n", "2", script)

    assert outcome.status == 1
    assert "Connection closed by peer" in outcome.err
    assert "Rank 1 had already exited with status 0" in outcome.err


@pytest.mark.slow
def test_a_crash_in_native_code_shows_the_python_stack(shell: Shell) -> None:
    script = shell.script("""
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def kernel(): ctypes.string_at(0)
        kernel() if rank == 1 else time.sleep(600)
    """)

    outcome = shell.run("-n", "2", script)

    assert outcome.status == 128 + signal.SIGSEGV
    assert outcome.err.startswith("Rank 1 was killed by SIGSEGV:")
    assert "in kernel" in outcome.err
    assert "worker.py" not in outcome.err


def test_our_own_error_shows_only_the_users_frames_and_only_once(shell: Shell) -> None:
    script = shell.script("""
        import atexit
        from shardwise.plan.presets import parse_strategy
        atexit.register(wait_for, "0", "1", "2")
        sys.excepthook = lambda *error, then=sys.excepthook: (mark(str(rank)), then(*error))
        parse_strategy("zero4", 3)
    """)

    outcome = shell.run("-n", "3", script)

    assert outcome.status == 1
    assert outcome.err.count("  File ") == outcome.err.count("Unknown strategy 'zero4'") == 1
    assert 'parse_strategy("zero4", 3)' in outcome.err
    assert outcome.err.endswith("2 more ranks failed in the same way.\n")


def test_a_mistake_in_the_loss_shows_no_frame_of_ours_but_a_surprise_in_our_code_does() -> None:
    def shown(call) -> str:
        with pytest.raises((RuntimeError, TypeError)) as caught:
            call()
        return format_error(caught.value)

    package = str(Path(sw.__file__).parent)
    with sw.distribute(torch.nn.Linear(4, 2)) as run:
        mistake = shown(lambda: run.backward(lambda model, x: model(x[:, :3]).mean(), torch.ones(2, 4)))
    assert "model(x[:, :3])" in mistake
    assert package not in mistake
    assert package in shown(lambda: chunk(None, 2, 0))


def overwritten(scores):
    return scores.sigmoid().mul_(2).mean()


@pytest.mark.parametrize(
    ("criterion", "words"),
    [
        (lambda scores: F.cross_entropy(scores, torch.tensor([1, 7])), "Target 7 is out of bounds"),
        (lambda scores: F.cross_entropy(scores, torch.tensor([1, 7]), torch.ones(2)), "Target 7 is out"),
        (lambda scores: F.cross_entropy(scores, [1, 0]), "must be Tensor, not list"),
        (overwritten, "modified by an inplace operation"),
    ],
)
def test_torchs_complaint_of_a_loss_shows_no_frame_of_ours(criterion, words) -> None:
    sw.distribute(torch.nn.Linear(4, 2), precision="fp16").close()  # From now on torch's backward is wrapped.
    with sw.distribute(torch.nn.Linear(4, 2)) as run, pytest.raises(Exception, match=words) as caught:
        run.backward(lambda model, x: criterion(model(x)), torch.ones(2, 4))
    assert str(Path(sw.__file__).parent) not in format_error(caught.value)


@pytest.mark.slow
def test_a_mistake_on_a_thread_shows_no_frame_of_ours(shell: Shell) -> None:
    script = shell.script("""
        import torch
        torch.ones(2, 3) @ torch.ones(2, 3)
    """)

    outcome = shell.run("-n", "2", "--backend", "threads", script)

    assert outcome.status == 1
    assert "torch.ones(2, 3) @ torch.ones(2, 3)" in outcome.err
    assert str(Path(sw.__file__).parent) not in outcome.err


@pytest.mark.slow
def test_a_ranks_exit_status_is_the_launchers_even_if_a_thread_holds_it_up(shell: Shell) -> None:
    script = shell.script("""
        import threading
        threading.Thread(target=time.sleep, args=[600]).start()
        sys.exit(3 if rank == 1 else 0)
    """)

    outcome = shell.run("-n", "2", script)

    assert (outcome.status, outcome.err) == (3, "Rank 1 exited with status 3.\n")

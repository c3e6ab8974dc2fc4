"""`shardwise run` without what only Linux offers. That tries our guards, and is no test of other systems."""

import json
import os
import signal

import pytest
from PIL import Image

from tests.launch.jobs import Shell

# Torch and the standard library know where they run, so only Shardwise is deceived.
SITECUSTOMIZE = """
import os, signal, sys

def hide(module, names, **disguises):
    hidden = {name: vars(module).pop(name) for name in (*names, *disguises) if hasattr(module, name)}

    def look_up(name):
        package = sys._getframe(1).f_globals.get("__package__") or ""
        known = disguises if package.startswith("shardwise") else hidden
        if name not in known:
            raise AttributeError(name)
        return known[name]

    module.__getattr__ = look_up

POSIX = "fork register_at_fork killpg setsid getpgid getuid pread pwrite memfd_create sysconf WNOHANG".split()
hide(os, POSIX + [name for name in vars(os) if name.lower().startswith(("sched_", "posix_f"))])
hide(signal, "SIGKILL SIGHUP SIGQUIT SIGSTOP SIGCONT SIGCHLD SIGALRM SIGUSR1 alarm pthread_sigmask".split())
hide(sys, [], platform="win32")
"""

TRAINING = """
    import torch
    import shardwise as sw
    from shardwise.data.tfrecord import checksum, header_of

    with open(f"{rank}.tfrecord", "wb") as file:
        file.write(b"".join(header_of(len(each)) + each + checksum(each) for each in (b"one", b"two")))
    assert sw.data.TFRecords(f"{rank}.tfrecord", raw=True)[1] == b"two"

    torch.manual_seed(0)
    images = sw.data.ImageFiles("images", transform=sw.data.ImageTransform(4))
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    run = sw.distribute(model, optimizer)
    batches = run.batches(images, 2)
    resumed = run.load("checkpoint", {"batches": batches}, missing_ok=True) is not None
    for batch in batches:
        loss = run.backward(lambda model, b: torch.nn.functional.cross_entropy(model(b[0]), b[1]), batch)
        optimizer.step()
        optimizer.zero_grad()
        run.save("checkpoint", {"batches": batches})
        if run.world_size > 1 and not resumed:
            sys.exit(3)
    run.export("model")
    run.print(json.dumps([run.comm.backend, loss.item()]))
"""


@pytest.fixture
def elsewhere(shell: Shell) -> dict[str, str]:
    (shell.folder / "site").mkdir()
    (shell.folder / "site" / "sitecustomize.py").write_text(SITECUSTOMIZE)
    paths = [str(shell.folder / "site"), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


@pytest.mark.full
def test_ranks_train_on_gloo_and_resume_after_a_restart(shell: Shell, elsewhere: dict[str, str]) -> None:
    for number in range(4):
        path = shell.folder / "images" / str(number % 2) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (60 * number, 0, 200)).save(path)
    script = shell.script(TRAINING)

    two = shell.run("-n2", "--max-restarts=1", script, **elsewhere)
    assert two.status == 0, two.err
    (shell.folder / "checkpoint").rename(shell.folder / "used")
    one = shell.run("-n1", "--backend=threads", script)

    assert json.loads(two.out) == ["gloo", pytest.approx(json.loads(one.out)[1], rel=1e-5)]


@pytest.mark.slow
def test_a_launcher_of_one_process_keeps_the_grace_period(shell: Shell, elsewhere: dict[str, str]) -> None:
    script = shell.script("""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        print("up")
        time.sleep(600)
    """)
    job = shell.start("-n2", "--grace=0.1", script, **elsewhere)
    job.read(2)
    assert len(job.family()) == 3

    job.process.send_signal(signal.SIGINT)
    outcome = job.finish()

    assert outcome.status == 128 + signal.SIGINT
    assert outcome.err == "Killing the ranks, which are still running 0.1 s after SIGINT.\n"

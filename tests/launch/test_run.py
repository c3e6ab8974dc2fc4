"""Healthy jobs on one host."""

import json
import subprocess
import sys

import pytest

from shardwise._utils.host import usable_cores
from tests.launch.jobs import AWKWARD, Shell, needs_mpi

IDENTITY = """
import atexit, multiprocessing, pickle
import neighbour

class Local: pass
def make(): return Local()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert type(pool.apply(make)) is Local
    atexit.register(pickle.dumps, Local())
    spec = __spec__ and __spec__.name
    is_main = vars(sys.modules["__main__"]) is globals()
    print(json.dumps([sys.argv, sys.path, __file__, __package__, spec, is_main, os.getcwd()]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "target"),
    [
        ([], ["code/train.py"]),
        pytest.param(["--backend", "mpi"], ["code/train.py"], marks=needs_mpi),
        pytest.param(["--backend", "mpi"], ["-m", "package.train"], marks=needs_mpi),
    ],
    ids=["script", "mpi", "module"],
)
def test_a_rank_sees_what_python_would_give_it(shell: Shell, flags: list[str], target: list[str]) -> None:
    for name in ("code/train.py", "package/train.py"):
        shell.script(IDENTITY, name)
    shell.script("", "neighbour.py" if "-m" in target else "code/neighbour.py")
    plain = subprocess.check_output(
        [sys.executable, *target, *AWKWARD], cwd=shell.folder, text=True, timeout=60
    )
    assert json.loads(plain)[0][1:] == AWKWARD

    outcome = shell.run("-n", "2", *flags, *target, *AWKWARD)

    assert (outcome.status, outcome.err) == (0, "")
    assert outcome.out == plain * 2


def test_ranks_get_torchruns_environment_and_the_flags(shell: Shell) -> None:
    script = shell.script("json.dump(dict(os.environ), open(f'{rank}.json', 'w'))")

    outcome = shell.run(
        "--strategy", "fsdp=*", "--backend", "gloo", script, THP_MEM_ALLOC_ENABLE="0", CUDA_VISIBLE_DEVICES=""
    )

    assert (outcome.status, outcome.out, outcome.err) == (0, "", "")
    ranks = usable_cores()
    assert len(list(shell.folder.glob("*.json"))) == ranks
    for rank in range(ranks):
        seen = json.loads((shell.folder / f"{rank}.json").read_text())
        expected = {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
            "MASTER_ADDR": "127.0.0.1",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "SHARDWISE_STRATEGY": "fsdp=*",
            "SHARDWISE_BACKEND": "gloo",
            "OMP_NUM_THREADS": "1",
            "THP_MEM_ALLOC_ENABLE": "0",
        }
        assert {name: seen.get(name) for name in expected} == expected
        assert "TORCH_CPP_LOG_LEVEL" not in seen


@pytest.mark.slow
def test_two_jobs_at_once_listen_on_loopback_only(shell: Shell) -> None:
    script = shell.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(int(sys.argv[1]))
        dist.all_reduce(total)
        print(total.item())
        wait_for("done")
        dist.destroy_process_group()
    """)
    jobs = [shell.start("-n", "2", script, "5"), shell.start("-n", "1", script, "7")]

    assert [jobs[0].read(2), jobs[1].read(1)] == [["10", "10"], ["7"]]
    listeners = jobs[0].listeners()
    assert len({owner for owner, _ in listeners}) == 3  # The store, and each rank's Gloo.
    assert all(on_loopback for _, on_loopback in listeners)

    shell.touch("done")
    assert [(outcome.status, outcome.err) for outcome in (job.finish() for job in jobs)] == [(0, "")] * 2

"""Help and mistakes, which are answered before torch is imported."""

import subprocess
import sys

import pytest

from tests.launch.jobs import Shell

MISTAKES = {
    "": "Name the script",
    "trian.py": "Did you mean train.py?",
    "elsewhere/fit.py": "Check the path",
    "python train.py": "Leave out 'python'",
    ".": "is a folder",
    "-m absent.train": "There is no module 'absent.train'",
    "--strategy zero4 train.py": "Unknown strategy 'zero4'",
    "-n 3 --strategy dp=2,fsdp=2 train.py": "needs 4 ranks, but the job has 3",
    "--nnodes 1:4 train.py": "same --rdzv-endpoint",
    "--nnodes 4:1 train.py": "the least and the most",
    "--nnodes 1:4 --rdzv-backend static train.py": "Use --rdzv-backend c10d",
    "--backend threads --max-restarts 1 train.py": "cannot restart ranks",
    "--grace nan train.py": "a number of seconds",
    "--nnodes 2 train.py": "need a place to meet",
    "--nnodes 2 --node-rank 2 train.py": "Number the hosts from 0",
    "--nnodes 2 --standalone train.py": "--standalone means one host",
    "--nnodes 2 --rdzv_endpoint localhost:port train.py": "Write HOST or HOST:PORT",
    "--nnodes 2 --rdzv-backend etcd-v2 --rdzv-endpoint localhost train.py": "Use static or c10d",
    "--rdzv-conf timeout train.py": "Write KEY=VALUE",
    "--hostfile hosts train.py": "Add --backend mpi",
    "--backend mpi --hostfile hosts train.py": "Cannot read the hostfile",
    "--backend mpi --nnodes 2 --master-addr 127.0.0.1 train.py": "List them in a --hostfile",
}


@pytest.mark.parametrize(("arguments", "remedy"), MISTAKES.items())
def test_a_mistake_gets_one_line_that_says_what_to_do(shell: Shell, arguments: str, remedy: str) -> None:
    shell.script("print('ran')")
    shell.script("raise ImportError('too slow for this')", "torch.py")

    outcome = shell.run(*arguments.split())

    assert (outcome.status, outcome.out) == (2, "")
    [line] = outcome.err.splitlines()
    assert remedy in line


@pytest.mark.parametrize(("command", "text"), [([], "Commands:"), (["run"], "shardwise run -n 4 train.py")])
def test_help_does_not_import_torch(command: list[str], text: str) -> None:
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "shardwise", *command, "--help"],
        capture_output=True,
        text=True,
        timeout=60,
        check=True,
    )

    assert text in result.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}

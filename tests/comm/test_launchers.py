"""One script finds its rank under every launcher."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

import shardwise as sw
from shardwise.comm.launchers import launched
from shardwise.comm.mpi_runtime import started_by_mpi
from shardwise.launch.mpirun import mpirun_command

SCRIPT = """
import json, os, psutil, torch
import shardwise as sw

if "OWN_GROUP" in os.environ:
    torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
run = sw.distribute(model, optimizer)
for batch in run.batches(torch.arange(12.0).view(6, 2) / 10, batch_size=3):
    loss = run.backward(lambda model, batch: model(batch).square().mean(), batch)
    optimizer.step()
listening = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}
addresses = {address for theirs in run.comm.exchange(list(listening)) for address in theirs}
run.print(json.dumps([run.world_size, loss.item(), list(addresses)]))
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    path = tmp_path_factory.mktemp("job") / "train.py"
    path.write_text(SCRIPT)
    return str(path)


@pytest.fixture(scope="module")
def expected_loss(script):
    size, loss, _ = output_of([[sys.executable, script]])
    assert size == 1
    return pytest.approx(loss, rel=1e-5)


def output_of(commands, environments=({},)):
    processes = [
        subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)
        for command, environment in zip(commands, environments, strict=True)
    ]
    try:
        output = "".join(process.communicate(timeout=120)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return json.loads(output)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["shm", "gloo", "mpi", "threads"])
def test_shardwise_run(script, expected_loss, backend):
    command = [sys.executable, "-m", "shardwise", "run", "-n2", "--backend", backend, script]
    assert output_of([command]) == [2, expected_loss, ["127.0.0.1"]]


@pytest.mark.slow
@pytest.mark.parametrize("environment", [{}, {"OWN_GROUP": "1", "GLOO_SOCKET_IFNAME": "lo"}])
def test_torchrun(script, expected_loss, environment):
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, script]
    assert output_of([command], [environment]) == [2, expected_loss, ["127.0.0.1"]]


@pytest.mark.slow
def test_mpirun(script, expected_loss):
    assert output_of([mpirun_command(2, [sys.executable, script], {})]) == [2, expected_loss, ["127.0.0.1"]]


@pytest.mark.slow
def test_variables_of_srun(script, expected_loss):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_NODELIST": "localhost"}
    step["MASTER_PORT"] = str(free_port())
    environments = [step | {"SLURM_PROCID": str(rank)} for rank in range(2)]
    assert output_of([[sys.executable, script]] * 2, environments) == [2, expected_loss, ["127.0.0.1"]]


def test_ranks_of_a_launcher_under_srun_are_not_mpis(monkeypatch):
    for name, value in {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "PMIX_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert started_by_mpi()
    monkeypatch.setenv("RANK", "5")
    monkeypatch.setenv("WORLD_SIZE", "8")
    assert not started_by_mpi()


def test_slurm_batch_script_is_one_process(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert launched().size == 1


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[03-07,09],cpu1", "gpu03"), ("a,b[1-2]", "a"), ("r[1,2]n[5-6]", "r1n5")]
)
def test_slurm_ranks_meet_on_the_first_node(monkeypatch, nodes, first):
    for name, value in {"PROCID": "1", "STEP_NUM_TASKS": "4", "STEP_NODELIST": nodes}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert launched().meeting_point[0] == first


@pytest.mark.parametrize(("rank", "message"), [("2", "no rank of a job"), ("first", "not a number")])
def test_bad_variables(monkeypatch, rank, message):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(sw.UsageError, match=message):
        launched()


@pytest.mark.slow
def test_exception_on_one_rank_ends_a_job_of_plain_mpirun():
    code = "import time, shardwise as sw; time.sleep(600 / sw.connect('mpi').rank)"
    command = mpirun_command(2, [sys.executable, "-c", code], {})
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert result.returncode != 0
    assert "ZeroDivisionError" in result.stderr


@pytest.mark.slow
def test_shm_needs_no_room_in_dev_shm():
    shrink = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=4k none /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*shrink, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    code = """
import torch, shardwise as sw

def task(comm):
    model = torch.nn.Linear(5000, 5000, bias=False)  # 100 MB
    torch.nn.init.ones_(model.weight)
    return sw.distribute(model).backward(lambda model, batch: model(batch).mean(), torch.ones(1, 5000)).item()

print(sw.spawn(task, 2, "shm"))
"""
    assert output_of([[*shrink, sys.executable, "-c", code]]) == [5000, 5000]

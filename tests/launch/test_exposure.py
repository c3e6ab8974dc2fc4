"""Where a job listens, and what it does with bytes that none of its own processes wrote."""

import base64
import datetime
import json
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch.distributed as dist

from shardwise.launch.mpirun import find_mpirun
from tests.comm.test_launchers import free_port
from tests.launch.jobs import TIMEOUT, Shell, needs_mpi
from tests.netns import Host, network

pytestmark = pytest.mark.slow

# Each rank lists the listeners of its network namespace, which are all the job's.
LISTS = """
    import psutil
    def listeners():
        found = {each.laddr.ip for each in psutil.net_connections("tcp") if each.status == "LISTEN"}
        return sorted(each.removeprefix("::ffff:") for each in found)
"""
RESTARTS_THEN_LISTS = f"""{LISTS}
    if os.environ["TORCHELASTIC_RESTART_COUNT"] != os.environ["TORCHELASTIC_MAX_RESTARTS"]:
        sys.exit(3) if rank == 0 else time.sleep(600)
    import torch.distributed as dist
    dist.init_process_group("gloo")
    print(*listeners())
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def hosts() -> Iterator[list[Host]]:
    with network(2) as hosts:
        yield hosts


def resolving(folder: Path, host: Host, node1: str) -> list[str]:
    """The prefix for a command on `host`, where the name node1 then means this address."""
    table = folder / f"hosts-{host.address}"
    table.write_text(f"127.0.0.1 localhost\n{node1} node1\n")
    return [*host.prefix, "sh", "-c", f'mount --bind {table} /etc/hosts && exec "$@"', "sh"]


@pytest.mark.parametrize(
    "flags",
    ["--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:29400", "--master-addr localhost --node-rank {}"],
)
def test_a_rendezvous_on_loopback_keeps_the_job_there(shell: Shell, hosts: list[Host], flags: str) -> None:
    script = shell.script(RESTARTS_THEN_LISTS)
    jobs = [
        shell.start("-n1", "--nnodes=2", *flags.format(node).split(), script, prefix=hosts[0].prefix)
        for node in range(2)
    ]

    assert [(each.status, each.out) for each in (job.finish() for job in jobs)] == [(0, "127.0.0.1\n")] * 2


@pytest.mark.full
@pytest.mark.parametrize(
    "flags", ["--rdzv-backend c10d --rdzv-endpoint node1:29400", "--master-addr node1 --node-rank {}"]
)
def test_each_host_listens_on_one_address_after_a_restart(
    shell: Shell, hosts: list[Host], flags: str
) -> None:
    script = shell.script(RESTARTS_THEN_LISTS)
    jobs = [
        shell.start(
            *("-n1", "--nnodes=2", "--max-restarts=1", *flags.format(node).split(), script),
            prefix=resolving(shell.folder, host, hosts[0].address),
        )
        for node, host in enumerate(hosts)
    ]

    outcomes = [job.finish() for job in jobs]

    assert [(each.status, each.out) for each in outcomes] == [(0, f"{host.address}\n") for host in hosts]


@pytest.mark.parametrize(
    "flags", ["--rdzv-backend c10d --rdzv-endpoint node1:29400", "--master-addr node1 --node-rank {}"]
)
def test_hosts_meet_where_a_name_is_loopback_on_its_own_host(
    shell: Shell, hosts: list[Host], flags: str
) -> None:
    script = shell.script("import shardwise as sw; print(sw.connect(timeout=60).exchange(rank))")
    jobs = [
        shell.start(
            *("-n1", "--nnodes=2", *flags.format(node).split(), script),
            prefix=resolving(shell.folder, host, hosts[0].address if node else "127.0.1.1"),
        )
        for node, host in enumerate(hosts)
    ]

    assert [(each.status, each.out) for each in (job.finish() for job in jobs)] == [(0, "[0, 1]\n")] * 2


def test_ranks_of_srun_listen_on_one_address_and_turn_away_another_job(
    shell: Shell, hosts: list[Host]
) -> None:
    script = shell.script(f"""{LISTS}
    import shardwise as sw
    comm = sw.connect(timeout=60)
    print(*listeners())
    comm.barrier()
    """)

    def srun(job: int, rank: int) -> subprocess.Popen[str]:
        step = {"JOB_ID": job, "PROCID": rank, "STEP_NUM_TASKS": 2, "STEP_NODELIST": "node[1-2]"}
        variables = {f"SLURM_{name}": str(value) for name, value in step.items()}
        return subprocess.Popen(
            [*resolving(shell.folder, hosts[rank], hosts[0].address), sys.executable, script],
            cwd=shell.folder,
            env=os.environ | variables | {"MASTER_PORT": "29500"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    ranks = [srun(job=7, rank=0), srun(job=8, rank=1)]
    try:
        assert "Another job meets at node1:29500" in ranks[1].communicate(timeout=TIMEOUT)[1]
        ranks[1] = srun(job=7, rank=1)
        assert [each.communicate(timeout=TIMEOUT)[0] for each in ranks] == [f"{h.address}\n" for h in hosts]
    finally:
        for each in ranks:
            each.kill()


def test_a_second_launcher_with_one_number_starts_no_ranks(shell: Shell) -> None:
    script = shell.script("print('up'); wait_for('done')")
    flags = ["-n1", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    jobs = [shell.start(*flags, f"--node-rank={node}", script) for node in range(2)]
    assert [job.read(1) for job in jobs] == [["up"]] * 2

    other = shell.run(*flags, "--node-rank=1", shell.script("print('up')", "other.py"))

    assert (other.status, other.out) == (2, "")
    assert "Give each job its own --master-port" in other.err
    shell.touch("done")
    assert [job.finish().status for job in jobs] == [0, 0]


@needs_mpi
def test_mpirun_stays_on_loopback_with_a_hostfile_of_one_host(shell: Shell, hosts: list[Host]) -> None:
    (shell.folder / "hosts.txt").write_text("localhost slots=2\n")
    script = shell.script(f"""{LISTS}
    from mpi4py import MPI
    print(json.dumps(listeners()))
    MPI.COMM_WORLD.barrier()
    """)

    outcome = shell.start("--backend=mpi", "--hostfile=hosts.txt", script, prefix=hosts[0].prefix).finish()

    assert (outcome.status, outcome.err) == (0, "")
    assert {each for line in outcome.out.splitlines() for each in json.loads(line)} - {"::1"} == {"127.0.0.1"}


@needs_mpi
def test_ranks_of_a_plain_mpirun_on_one_host_stay_on_loopback_and_unpickle_nothing(hosts: list[Host]) -> None:
    code = """
import psutil, shardwise as sw
from shardwise.comm.launchers import load_mpi
load_mpi().pickle.__init__(loads=lambda data: exit("mpi4py unpickled a message"))
sw.connect("mpi")
print(*{each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"})
"""
    mpirun = [*hosts[0].prefix, find_mpirun(), "-n", "2", "--allow-run-as-root", "--oversubscribe"]

    out = subprocess.check_output([*mpirun, sys.executable, "-c", code], text=True, timeout=TIMEOUT)

    assert out.replace("\n", "") == "127.0.0.1" * 2


class Touch:
    """Makes a file when it is unpickled."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __reduce__(self) -> tuple[object, ...]:
        return Path.touch, (self.path,)


@pytest.mark.parametrize("nnodes", ["2", "1:2"], ids=["waiting", "running"])
def test_a_pickle_in_the_rendezvous_is_never_loaded(shell: Shell, nnodes: str) -> None:
    port, mark, key = free_port(), shell.folder / "ran", "torch.rendezvous.job"
    flags = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"]
    script = shell.script("print('up'); time.sleep(600)")
    job = shell.start("-n1", f"--nnodes={nnodes}", *flags, "--rdzv-conf=last_call_timeout=1", script)
    store = dist.TCPStore("127.0.0.1", port, timeout=datetime.timedelta(seconds=TIMEOUT))
    store.wait([key])
    if nnodes == "1:2":
        job.read(1)

    store.set(key, base64.b64encode(pickle.dumps(Touch(mark))))
    deadline = time.monotonic() + TIMEOUT
    while job.process.poll() is None and not mark.exists() and time.monotonic() < deadline:
        time.sleep(0.05)

    assert not mark.exists()
    outcome = job.finish()
    assert outcome.status == 1
    assert "a state that this version of Shardwise did not write" in outcome.err
    assert "Traceback" not in outcome.err

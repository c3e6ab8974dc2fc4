"""Jobs across hosts, each with its own launcher."""

import os
import signal
from collections.abc import Iterator

import pytest

from tests.launch.jobs import Launcher, Outcome, Shell
from tests.netns import Host, network

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def hosts() -> Iterator[list[Host]]:
    with network(2) as hosts:
        yield hosts


def start_static(shell: Shell, hosts: list[Host], script: str) -> list[Launcher]:
    flags = ["--nnodes=2", "--nproc_per_node=1", "--master_addr", hosts[0].address, "--master_port=29611"]
    return [
        shell.start(*flags, "--node_rank", str(index), script, prefix=host.prefix)
        for index, host in enumerate(hosts)
    ]


def test_hosts_of_different_sizes_meet_by_c10d_and_reduce(shell: Shell, hosts: list[Host]) -> None:
    script = shell.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(rank + 1)
        dist.all_reduce(total)
        print(total.item(), os.environ["LOCAL_WORLD_SIZE"])
        dist.destroy_process_group()
    """)
    flags = [
        "--nnodes",
        "2",
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        hosts[1].address,
        "--rdzv-id",
        "job",
    ]
    jobs = [
        shell.start(*flags, "--strategy", "fsdp=3", "-n", ranks, script, prefix=host.prefix)
        for ranks, host in zip("12", hosts, strict=True)
    ]

    outcomes = [job.finish() for job in jobs]

    assert outcomes == [Outcome(0, "6 1\n", ""), Outcome(0, "6 2\n6 2\n", "")]


def test_every_host_shows_the_root_cause(shell: Shell, hosts: list[Host]) -> None:
    script = shell.script("""
        if rank == 1:
            raise ValueError("bad batch")
        time.sleep(600)
    """)

    first, second = (job.finish() for job in start_static(shell, hosts, script))

    assert first == second
    assert first.status == 1
    assert first.err.startswith("Rank 1 failed:")
    assert first.err.endswith("ValueError: bad batch\n")


def test_a_host_stops_when_the_first_one_is_killed(shell: Shell, hosts: list[Host]) -> None:
    first, second = start_static(shell, hosts, shell.script("print(os.getppid()); time.sleep(600)"))
    [agent] = first.read(1)
    second.read(1)

    os.kill(int(agent), signal.SIGKILL)

    assert first.finish().status == 128 + signal.SIGKILL
    outcome = second.finish()
    assert outcome.status == 1
    [line] = outcome.err.splitlines()
    assert line.startswith("The launcher that hosts the rendezvous is gone")


def test_a_host_that_never_comes_is_an_error(shell: Shell, hosts: list[Host]) -> None:
    flags = ["--nnodes", "2", "--master-addr", hosts[0].address, "--rdzv-conf", "timeout=1"]

    outcome = shell.start(*flags, shell.script("print('ran')"), prefix=hosts[0].prefix).finish()

    assert (outcome.status, outcome.out) == (1, "")
    [line] = outcome.err.splitlines()
    assert line.startswith(f"Error: The 2 hosts did not meet at {hosts[0].address}:29500")

"""Jobs on two hosts, which are network namespaces."""

import json
import re
from pathlib import Path

import pytest

from tests.netns import network

pytestmark = pytest.mark.slow

ROOT = str(Path(__file__).parents[2])
PATIENCE = 220  # Seconds. These jobs hold two conformance suites and several trainings.

EVERYTHING = """
    import psutil, torch
    import shardwise as sw
    from tests.comm.conformance import CHECKS
    from tests.training.parity import Recipe, distance, train
    from tests.training.models import NET

    comm = sw.connect(timeout=60)
    interleaved = comm.split(0, key=comm.rank % 2)  # Its hosts do not hold consecutive ranks.
    for check in CHECKS:
        check(comm)
        check(interleaved)
    expected = train(Recipe(NET))["weights"]
    errors = [distance(train(Recipe(NET), each, comm.rank)["weights"], expected) for each in STRATEGIES]

    tensor, sent = torch.ones(1_000_000), lambda: psutil.net_io_counters(pernic=True)["eth0"].bytes_sent
    crossed = []
    for _ in range(5):  # On a busy machine TCP sends some segments twice.
        comm.barrier()
        before = sent()
        comm.barrier()
        comm.all_reduce(tensor)
        comm.barrier()
        crossed.append((sent() - before) / tensor.nbytes)
    if comm.rank == 0:
        print(json.dumps([comm.backend, max(errors), min(crossed)]))
"""


@pytest.fixture(scope="module")
def hosts():
    with network(2) as hosts:
        yield hosts


def start(shell, hosts, script, ranks):
    flags = ["--nnodes=2", f"-n{ranks}", "--master-addr", hosts[0].address]
    return [
        shell.start(*flags, f"--node-rank={index}", script, prefix=host.prefix, PYTHONPATH=ROOT)
        for index, host in enumerate(hosts)
    ]


def check(outcome, backend):
    assert outcome.status == 0, outcome.err
    chosen, error, crossed = json.loads(outcome.out)
    assert chosen == backend
    assert error < 1e-5
    assert 1 <= crossed < 1.1  # A host sends one tensor's worth, however many ranks it has.


def test_shm_within_hosts_and_gloo_between(shell, hosts):
    script = shell.script('    STRATEGIES = ["zero2", "zero3", "dp=2,fsdp=2"]' + EVERYTHING)
    first, second = (job.finish(PATIENCE) for job in start(shell, hosts, script, ranks=2))
    assert second.status == 0, second.err
    check(first, "shm")


@pytest.mark.full
def test_shm_within_hosts_and_mpi_between(shell, hosts):
    (shell.folder / "hosts").write_text(f"{hosts[0].address} slots=2\n{hosts[1].address} slots=1\n")
    job = shell.start(
        *("--backend", "mpi", "--hostfile", "hosts", shell.script('    STRATEGIES = ["zero3"]' + EVERYTHING)),
        prefix=hosts[0].prefix,
        PRTE_MCA_plm_ssh_agent=str(shell.login_to(hosts[1])),
        GLOO_SOCKET_IFNAME="eth0",  # These hosts have no names that the other could look up.
        PYTHONPATH=ROOT,
    )
    check(job.finish(PATIENCE), "mpi")


def test_rank_that_leaves_is_named_on_the_other_host(shell, hosts):
    script = shell.script("""
        import shardwise as sw
        comm = sw.connect()
        if comm.rank != 3:
            comm.barrier()
    """)
    for outcome in [job.finish() for job in start(shell, hosts, script, ranks=2)]:
        assert outcome.status == 1
        assert re.search(r"rank 3 died or left while rank \d waited in barrier\(\) at train.py", outcome.err)

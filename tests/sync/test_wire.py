"""What really crosses a network interface, between two hosts that are network namespaces."""

import json
from pathlib import Path

import pytest

from tests.launch.jobs import Shell
from tests.netns import network
from tests.sync.links import limit

ROOT = str(Path(__file__).parents[2])

TRAFFIC = """
    import torch
    import shardwise as sw
    from shardwise.tools.demo import TinyGPT
    from shardwise.tools.demo import next_token_loss
    from shardwise.sync import AsyncSGD, Compress, LocalSGD
    from tests.sync.links import bytes_on_interface

    def traffic(sync):
        model, steps = TinyGPT(), 8 if sync == "low_bandwidth" or isinstance(sync, LocalSGD) else 2
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with sw.distribute(model, optimizer, sync=sync, batch="local", timeout=80) as run:
            run.comm.barrier()
            before = bytes_on_interface(), run.comm.bytes_sent
            run.comm.barrier()
            for _ in range(steps):
                run.backward(next_token_loss, torch.randint(90, (1, 9)))
                optimizer.step()
                optimizer.zero_grad()
            run.full_state_dict()
            after = bytes_on_interface(), run.comm.bytes_sent
            run.comm.barrier()
            wire, counted = ((now - then) / steps for now, then in zip(after, before))
            return dict(wire=wire, counted=counted, promised=run.sync.bytes_per_step, **vars(run.sync.link))

    results = {sync: traffic(eval(sync)) for sync in sys.argv[1:]}
    if rank == 0:
        print(json.dumps(results))
"""

EXACT = "'high_bandwidth'"
SAVINGS = {
    EXACT: 1,
    "Compress('bf16')": 1.9,
    "Compress('int8')": 3.5,
    "Compress('topk', ratio=0.01)": 20,
    "Compress('powersgd', rank=8)": 20,
    "LocalSGD(8)": 7.8,
    "'low_bandwidth'": 20,
    "AsyncSGD(2)": 0.97,
}


def measure(folder, policies, ranks=1, mbit=None, flags=()):
    shell = Shell(folder)
    try:
        with network(2) as hosts:
            if mbit:
                limit(hosts, mbit)
            arguments = ["--nnodes=2", f"-n{ranks}", "--master-addr", hosts[0].address, *flags]
            script = [shell.script(TRAFFIC), *policies]
            jobs = [
                shell.start(*arguments, f"--node-rank={index}", *script, prefix=host.prefix, PYTHONPATH=ROOT)
                for index, host in enumerate(hosts)
            ]
            outcomes = [job.finish() for job in jobs]
    finally:
        shell.close()
    assert [outcome.status for outcome in outcomes] == [0, 0], outcomes
    return json.loads(outcomes[0].out)


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    return measure(tmp_path_factory.mktemp("wire"), SAVINGS, mbit=100)


@pytest.mark.slow
@pytest.mark.parametrize("sync", SAVINGS)
def test_fewer_bytes_cross_the_wire_and_all_counts_agree(traffic, sync):
    result = traffic[sync]
    assert traffic[EXACT]["counted"] / result["counted"] >= SAVINGS[sync]
    assert traffic[EXACT]["wire"] / result["wire"] >= SAVINGS[sync]
    # The summary leaves out the ranks' short notes to each other, and `bytes_sent` the network's headers.
    assert result["promised"] <= result["counted"] <= result["promised"] + 16_000
    assert result["counted"] <= result["wire"] <= 1.1 * result["counted"] + 24_000


@pytest.mark.slow
def test_the_link_is_measured(traffic):
    """A busy machine can only make it seem slower."""
    assert 30e6 < 8 * max(result["bandwidth"] for result in traffic.values()) < 150e6


@pytest.mark.full
def test_a_hybrid_mesh_compresses_all_that_leaves_a_host(tmp_path):
    policies = [EXACT, "Compress('int8')", "LocalSGD(8)"]
    exact, int8, local = measure(tmp_path, policies, 2, flags=["--strategy", "dp=2,fsdp=2"]).values()
    assert exact["wire"] / int8["wire"] > 3
    assert exact["wire"] / local["wire"] > 7

"""If rank 0 hosts the job's store and goes, it is named. Ranks are threads, on a real store."""

import contextlib
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardwise as sw
from shardwise.comm import world
from shardwise.comm.addresses import LOOPBACK
from shardwise.comm.job import Job, join_store
from tests.comm.test_launchers import free_port

LOST = "rank 0 died or left, .* store, which rank 0 hosts, .* `shardwise run`"


@pytest.fixture
def servers(monkeypatch):
    """Holds rank 0's job, as it finds it with no launcher. Its store ends when the list is cleared."""
    variables = {"RANK": 0, "WORLD_SIZE": 3, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": free_port()}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("TORCHELASTIC_USE_AGENT_STORE", raising=False)
    return [Job.discover(10)]


def jobs_of(servers):
    """Each rank's, with a client of its own."""
    place = servers[0]._store_address()
    return [dataclasses.replace(servers[0], rank=rank, store=join_store(*place, 10)) for rank in range(3)]


def test_rank_0_is_named_if_it_dies_while_others_wait_to_join(servers):
    job = jobs_of(servers)[1]
    threading.Timer(0.2, servers.clear).start()
    with pytest.raises(sw.RankLost, match=LOST):
        world.World(job, 10)


@pytest.mark.parametrize("raises", [True, False])
def test_rank_0_is_named_if_it_has_gone_before_the_others_split(servers, raises, capfd):
    gone = threading.Event()

    def run_rank(job):
        with contextlib.suppress(ZeroDivisionError), world.acting_as(job, 10) as own:
            rest = sw.connect("gloo", timeout=10).split(1 if job.rank else None)
            if rest:
                assert gone.wait(10)
                with pytest.raises(sw.RankLost, match=LOST):
                    rest.split(0)
                return
            own._timeout = 0.1  # For which it waits at its end.
            if raises:
                raise ZeroDivisionError
        servers.clear()
        gone.set()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run_rank, jobs_of(servers)))
    assert "frame #" not in capfd.readouterr().err

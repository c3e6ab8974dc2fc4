import math
import os
from pathlib import Path

import pytest

from shardwise._utils.host import cpu_quota, usable_cores
from shardwise.launch.job import rank_environment


def test_ranks_share_the_cores_and_each_has_a_thread(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    assert rank_environment(1)["OMP_NUM_THREADS"] == str(usable_cores())
    assert rank_environment(usable_cores() + 1)["OMP_NUM_THREADS"] == "1"


def test_what_the_user_set_is_left_alone(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in rank_environment(2):
        monkeypatch.setenv(name, "0")

    assert rank_environment(2) == {}


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_only_cores_in_the_affinity_mask_count() -> None:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/pod/job", {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "800000 100000"}, 2.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        # A container sees its own group at the root of the mount, not under the path that it is told.
        (
            "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "150000", "cpu,cpuacct/cpu.cfs_period_us": "50000"},
            3,
        ),
    ],
)
def test_the_tightest_quota_holds(
    tmp_path: Path, membership: str, files: dict[str, str], cores: float
) -> None:
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    assert cpu_quota(tmp_path / "membership", tmp_path) == cores

"""A run removes only its own line of checkpoints, and resumes from no other run's."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
import warnings

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.checkpoint import folder as folders
from tests.checkpoint.legs import edited_manifest, on_threads
from tests.checkpoint.test_files import FORMAT_1

pytestmark = pytest.mark.filterwarnings("ignore:.*also holds checkpoints of another run")


def start(width=3):
    model = nn.Linear(2, width)
    return sw.distribute(model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9))


def job(folder, name, saves, load=None, keep=3, width=3):
    """A script from start to end. Returns what it loaded."""
    with start(width) as run:
        loaded = load and run.load(load)
        for count in range(1, saves + 1):
            run.save(folder, {"of": f"{name}{count}"}, keep=keep)
        return loaded and loaded.get("of")


def numbers(folder):
    return sorted(int(name.removeprefix("save-")) for name in os.listdir(folder))


def damage(folder, *numbers, file="rank-00000.safetensors"):
    for number in numbers:
        os.truncate(folder / f"save-{number:06}" / file, 10)


def test_a_new_run_keeps_an_earlier_ones_checkpoints_and_says_so_once(tmp_path):
    job(tmp_path, "a", 3)

    with warnings.catch_warnings(record=True, action="always") as caught:
        on_threads(2, lambda _: job(tmp_path, "b", 5))

    assert numbers(tmp_path) == [1, 2, 3, 6, 7, 8]
    assert ["another run, such as save-000003" in str(each.message) for each in caught] == [True]
    with pytest.raises(sw.CheckpointError, match=r"(?s)of 2 runs.*save-000008, saved.*save-000003, saved"):
        job(tmp_path, "c", 0, load=tmp_path)
    assert job(tmp_path, "c", 0, load=tmp_path / "save-000003") == "a3"


def test_restarts_prune_as_one_run_would(tmp_path):
    job(tmp_path, "a", 2)
    with warnings.catch_warnings(action="error"):
        loaded = [job(tmp_path, name, 2, load=tmp_path) for name in "bcd"]

    assert loaded == ["a2", "b2", "c2"]
    assert numbers(tmp_path) == [6, 7, 8]


def test_two_runs_of_one_script_each_keep_and_find_their_own(tmp_path):
    with start() as generator, start() as critic:
        for step in range(4):
            generator.save(tmp_path, {"of": f"g{step}"}, keep=2)
            critic.save(tmp_path, {"of": f"c{step}"}, keep=2)
        assert [generator.load(tmp_path), critic.load(tmp_path)] == [{"of": "g3"}, {"of": "c3"}]

    assert numbers(tmp_path) == [5, 6, 7, 8]
    with start() as run, pytest.raises(sw.CheckpointError, match="unclear which is meant"):
        run.load(tmp_path, missing_ok=True)


def test_of_several_runs_the_only_one_that_fits_is_loaded(tmp_path):
    job(tmp_path, "narrow", 1)
    job(tmp_path, "wide", 1, width=4)

    assert [job(tmp_path, "", 0, load=tmp_path, width=width) for width in (3, 4)] == ["narrow1", "wide1"]


def test_two_jobs_that_resumed_from_one_checkpoint_are_two_runs(tmp_path):
    job(tmp_path, "a", 1)
    with start() as first, start() as second:
        first.load(tmp_path), second.load(tmp_path)
        first.save(tmp_path, keep=1), second.save(tmp_path, keep=1)

    assert numbers(tmp_path) == [2, 3]
    with pytest.raises(sw.CheckpointError, match="of 2 runs"):
        job(tmp_path, "", 0, load=tmp_path)


def test_two_runs_from_one_pretrained_checkpoint_are_two_runs(tmp_path):
    job(tmp_path / "base", "base", 1)
    for name in "ab":
        job(tmp_path / "tuned", name, 2, load=tmp_path / "base", keep=1)

    assert (numbers(tmp_path / "base"), numbers(tmp_path / "tuned")) == ([1], [2, 4])
    with pytest.raises(sw.CheckpointError, match="of 2 runs"):
        job(tmp_path, "", 0, load=tmp_path / "tuned")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("keep", "left"), [(3, [1, 2, 3, 4]), (1, [1, 3, 4])])
def test_going_back_keeps_that_checkpoint_and_resumes_from_the_new_line(tmp_path, restarts, keep, left):
    with start() as first, start() as second:
        for _ in range(3):
            first.save(tmp_path)
        run = second if restarts else first
        run.load(tmp_path / "save-000001")
        run.save(tmp_path, {"of": "new"}, keep=keep)

    assert numbers(tmp_path) == ([1, 2, 3, 4] if restarts else left)
    assert job(tmp_path, "", 0, load=tmp_path) == "new"


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("file", ["rank-00000.safetensors", "manifest.json"])
def test_damaged_checkpoints_never_displace_the_good_one(tmp_path, restarts, file):
    with start() as first, start() as second:
        for _ in range(3):
            first.save(tmp_path)
        damage(tmp_path, 2, 3, file=file)
        run = second if restarts else first
        with pytest.warns(sw.ShardwiseWarning, match="Falling back to the older save-000001"):
            run.load(tmp_path)
        run.save(tmp_path, {"of": "new"})

    assert numbers(tmp_path) == [1, 2, 3, 4]
    assert job(tmp_path, "", 0, load=tmp_path) == "new"


def test_a_damaged_checkpoint_is_not_replaced_by_another_runs(tmp_path):
    job(tmp_path, "other", 1)
    with start() as run:
        run.save(tmp_path)
        damage(tmp_path, 2, file="manifest.json")
        with pytest.raises(sw.CheckpointError, match="no older checkpoint"):
            run.load(tmp_path)
    with pytest.raises(sw.CheckpointError, match="of 2 runs"):
        job(tmp_path, "", 0, load=tmp_path)


def test_a_sweep_from_one_named_checkpoint_is_told_of_the_earlier_run(tmp_path):
    job(tmp_path, "base", 1)
    job(tmp_path, "a", 1, load=tmp_path / "save-000001")

    with pytest.warns(sw.ShardwiseWarning, match="another run, such as save-000002"):
        job(tmp_path, "b", 1, load=tmp_path / "save-000001")


def test_a_restarted_job_that_goes_back_to_its_best_checkpoint_resumes(tmp_path):
    last, best = tmp_path / "last", tmp_path / "best"
    with start() as run:
        run.save(best)
        run.save(last)
    job(last, "second", 2, load=last)
    with start() as run, warnings.catch_warnings(action="error"):
        run.load(last)
        run.load(best)
        run.save(last, {"of": "third"})

    assert job(last, "", 0, load=last) == "third"


def test_a_second_folder_follows_the_run_through_a_restart(tmp_path):
    """The best model was saved after the checkpoint that the run resumes from."""
    last, best = tmp_path / "last", tmp_path / "best"
    with start() as run:
        run.save(last)
        run.save(best, {"of": "before"}, keep=1)
    job(best, "after", 2, load=last, keep=1)

    assert job(best, "", 0, load=best) == "after2"
    assert numbers(best) == [1, 3]


def test_a_run_that_keeps_going_back_does_not_fill_the_disk(tmp_path):
    with start() as run:
        run.save(tmp_path / "best")
        for _ in range(6):
            run.load(tmp_path / "best")
            run.save(tmp_path / "last", keep=2)

    assert numbers(tmp_path / "last") == [4, 5, 6]


@pytest.fixture
def old(tmp_path):
    """Three checkpoints as the first release wrote them, which say nothing of their run."""
    for number in (1, 2, 3):
        path = shutil.copytree(FORMAT_1 / "save-000001", tmp_path / f"save-{number:06}")
        with edited_manifest(path) as contents:
            assert "lineage" not in contents["values"]
            contents["values"]["state"]["of"] = {"object": False, "values": [f"old{number}"]}
    return tmp_path


def test_checkpoints_without_a_lineage_are_not_pruned_by_a_new_run(old):
    job(old, "new", 3, keep=1)

    assert numbers(old) == [1, 2, 3, 6]


def test_checkpoints_without_a_lineage_resume_in_the_order_of_their_numbers(old):
    assert job(old, "", 0, load=old) == "old3"
    damage(old, 3)
    with pytest.warns(sw.ShardwiseWarning, match="Falling back"):
        assert job(old, "new", 2, load=old, keep=1) == "old2"

    assert numbers(old) == [1, 3, 5]
    assert job(old, "", 0, load=old) == "new2"


@pytest.mark.slow
def test_only_drafts_whose_job_is_gone_are_cleared(tmp_path):
    code = "import sys, pathlib, shardwise.checkpoint.folder as f; f.Draft.begin(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, timeout=120)
    live = folders.Draft.begin(tmp_path)
    elsewhere, idle = (tmp_path / f".saving-00000{n}.{'0' * 16}-{'f' * 16}-999999999" for n in (3, 4))
    for number, marker in enumerate((elsewhere, idle), 3):
        marker.touch()
        (tmp_path / f"save-{number:06}").mkdir()
    os.utime(idle, (time.time() - 4000,) * 2)

    job(tmp_path, "a", 1)

    assert set(tmp_path.glob(".saving-*")) == {live.marker, elsewhere}
    assert sorted(path.name for path in tmp_path.glob("save-*")) == [f"save-00000{n}" for n in (2, 3, 5)]


def test_a_save_under_way_on_another_host_outlasts_a_job_that_resumed_from_its_run(tmp_path, monkeypatch):
    commit = folders.Draft.commit

    def commit_after_a_fork(draft, contents):
        monkeypatch.undo()
        monkeypatch.setattr(folders, "host_identity", lambda: "f" * 16)
        monkeypatch.setattr(folders.psutil, "pid_exists", lambda _: False)
        assert job(tmp_path, "fork", 2, load=tmp_path, keep=1) == "a1"
        commit(draft, contents)

    with start() as run:
        run.save(tmp_path, {"of": "a1"})
        monkeypatch.setattr(folders.Draft, "commit", commit_after_a_fork)
        run.save(tmp_path, {"of": "a2"})
        assert run.load(tmp_path) == {"of": "a2"}


SAVER = """
    import torch, shardwise as sw
    name = sys.argv[1]
    run = sw.distribute(torch.nn.Linear(64, 64))
    assert run.load("ckpt", missing_ok=True) is None
    mark(name)
    wait_for("a", "b")
    for step in range(40):
        run.save("ckpt", {"of": [name, step]}, background=step % 3 == 0)
    assert run.load("ckpt") == {"of": [name, 39]}
"""


@pytest.mark.slow
def test_two_jobs_save_to_one_folder_at_once(shell):
    script = shell.script(SAVER)
    outcomes = [each.finish(200) for each in [shell.start("-n", "2", script, name) for name in "ab"]]

    for outcome in outcomes:
        assert outcome.status == 0, outcome.err
        assert outcome.err.count("checkpoints of another run") <= 1
    folder = shell.folder / "ckpt"
    with contextlib.closing(sw.distribute(nn.Linear(64, 64))) as run:
        with pytest.raises(sw.CheckpointError, match="of 2 runs"):
            run.load(folder)
        kept = sorted(run.load(path)["of"] for path in folder.iterdir())
    assert kept == [[name, step] for name in "ab" for step in (37, 38, 39)]

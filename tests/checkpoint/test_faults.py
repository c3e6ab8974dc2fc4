"""What is wrong with a checkpoint is named on every rank, and costs nothing that was there."""

import errno
import json
import os
import pickle
import resource
import shutil
import signal
import threading

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import shardwise as sw
from tests.checkpoint.legs import Course, assert_same, on_threads, snapshot, trained
from tests.crew import on
from tests.training.models import Net, regression
from tests.training.parity import adamw, sgd

SHARD = "rank-00001.safetensors"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")

    def script(_):
        with trained(seed=1) as (run, _, _):
            run.save(folder, {"step": 1})
            run.save(folder, {"step": 2})

    on_threads(2, script)
    return folder


@pytest.fixture
def saves(original, tmp_path):
    return shutil.copytree(original, tmp_path / "ckpt")


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def flip_a_bit(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


def refusals(path, match, course=None, state=None, error=sw.CheckpointError):
    """Every rank raises the same error, is left as it was, and can still work."""

    def script(_):
        with trained(course=course) as parts:
            before = snapshot(*parts)
            with pytest.raises(error, match=match) as caught:
                parts[0].load(path, state and state(parts[0]), missing_ok=True)
            assert_same(snapshot(*parts), before)
            return str(caught.value)

    assert len(set(on_threads(2, script))) == 1


DAMAGE = {
    f"{SHARD} is missing": lambda save: (save / SHARD).unlink(),
    f"{SHARD} has 100 bytes": lambda save: os.truncate(save / SHARD, 100),
    f"{SHARD} was altered": lambda save: edit(save / SHARD, flip_a_bit),
    "manifest.json is missing": lambda save: (save / "manifest.json").unlink(),
    "manifest.json is cut short": lambda save: os.truncate(save / "manifest.json", 100),
    "manifest.json was altered": lambda s: edit(s / "manifest.json", lambda d: d.replace(b"0.01", b"0.02")),
    "is not JSON": lambda save: (save / "manifest.json").write_text("[" * 100_000),
    "is not a Shardwise manifest": lambda save: (save / "manifest.json").write_text("[]"),
    "is larger than the limit of 1 GiB": lambda save: os.truncate(save / "manifest.json", 2 << 30),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_and_the_checkpoint_before_serves(saves, cause):
    DAMAGE[cause](saves / "save-000002")

    refusals(saves / "save-000002", cause)
    with trained() as (run, _, _), pytest.warns(sw.ShardwiseWarning, match=f"000002 is damaged: .*{cause}"):
        assert run.load(saves) == {"step": 1}


def test_with_all_damaged_missing_ok_does_not_start_afresh(saves):
    for save in saves.iterdir():
        (save / SHARD).unlink()

    refusals(saves, "save-000002 is damaged.*save-000001 is damaged.*no older checkpoint")


def test_checkpoints_that_a_purge_has_emptied_are_damage_too(saves):
    for path in saves.glob("*/*"):
        path.unlink()

    refusals(saves, "save-000002 is damaged: manifest.json is missing.*no older checkpoint")


def test_a_folder_out_of_reach_is_not_taken_for_a_new_one(tmp_path):
    (tmp_path / "mount").symlink_to("mount")  # Unlike a lack of permission, this stops root too.

    refusals(tmp_path / "mount/ckpt", "Cannot read .*mount/ckpt")


def test_a_folder_that_cannot_be_flushed_costs_no_older_checkpoint(saves, monkeypatch):
    def fail_on_folders(descriptor):
        if os.path.isdir(descriptor):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", fail_on_folders)
    with trained() as (run, _, _), pytest.raises(sw.CheckpointError, match="Input/output error"):
        run.save(saves, keep=1)

    assert sorted(os.listdir(saves)) == ["save-000001", "save-000002"]


def test_a_failure_past_the_checks_says_that_the_model_was_touched(saves):
    with trained() as (run, _, optimizer):
        optimizer.register_load_state_dict_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(sw.CheckpointError, match=r"ZeroDivisionError.*partly loaded"):
            run.load(saves)


@pytest.mark.parametrize("background", [False, True])
def test_a_tensor_with_no_memory_of_its_own_is_refused(tmp_path, background):
    """As the moments of a low-bit optimizer are."""
    with trained() as (run, model, optimizer):
        optimizer.state[model.shift]["packed"] = TwoTensor(torch.ones(1), torch.ones(1))
        with pytest.raises(sw.UsageError, match="shift/packed is a TwoTensor"):
            run.save(tmp_path, background=background)


def test_a_newer_format_is_refused_and_not_passed_over(saves):
    edit(
        saves / "save-000002/manifest.json", lambda d: d.replace(b'"format_version":3', b'"format_version":4')
    )

    refusals(saves, "format version 4, and this Shardwise reads up to 3")


def wider():
    model = Net()
    model.shift = nn.Parameter(torch.zeros(3))
    return model


@pytest.mark.parametrize(
    ("course", "match"),
    [
        (Course(regression(wider)), r"another model: shift is float32\[1\] there, and float32\[3\] here"),
        (Course(regression(lambda: Net(depth=4))), "another model: it lacks blocks.3.norm.weight"),
        (Course(regression(lambda: Net(depth=2))), "another model: this model lacks blocks.2.norm.weight"),
        (Course(optimizer=lambda m: sgd(m.parameters())), "saved with AdamW, and this run has SGD"),
        (
            Course(optimizer=lambda m: adamw(m.stem.parameters())),
            "is in group 0 of AdamW there, but not here",
        ),
    ],
    ids=["shape", "more", "fewer", "optimizer", "groups"],
)
def test_a_checkpoint_of_something_else_is_refused(saves, course, match):
    refusals(saves, match, course)


def test_state_that_does_not_fit_is_refused(saves):
    refusals(saves, r"holds no 'epoch', only \['step'\]", state=lambda _: {"epoch": 0})
    refusals(saves, "'step' was saved as a plain value", state=lambda _: {"step": nn.Linear(1, 1)})


def test_an_object_that_refuses_its_state_on_one_rank_leaves_the_model_alone(tmp_path):
    with trained(seed=1) as (run, _, _):
        run.save(tmp_path, {"probe": nn.Linear(1, 1)})

    refusals(
        tmp_path, "size mismatch.*Seen by rank 1", state=lambda run: {"probe": nn.Linear(1, 1 + run.rank)}
    )


def test_pickles_are_never_opened(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Trap()))

    refusals(tmp_path, "metadata is a pickle")
    refusals(tmp_path / ".metadata", "is not a folder")
    assert not (tmp_path / "ran").exists()


def test_no_checkpoint_is_none_or_an_error(tmp_path):
    with trained() as (run, _, _):
        assert run.load(tmp_path / "ckpt", missing_ok=True) is None
        assert run.load(tmp_path, missing_ok=True) is None
        with pytest.raises(sw.CheckpointError, match="There is no checkpoint in"):
            run.load(tmp_path / "ckpt")


def test_a_manifest_may_be_laid_out_anew(saves):
    path = saves / "save-000002/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")

    with trained() as (run, _, _):
        assert run.load(saves / "save-000002") == {"step": 2}


def test_pruning_keeps_the_newest_and_all_that_is_not_ours(saves, tmp_path):
    elsewhere = shutil.copytree(saves / "save-000001", tmp_path / "best")
    (saves / "save-000000").symlink_to(elsewhere)
    (saves / "save-000003").mkdir()
    theirs = ["save-000001/notes.txt", "save-000003/manifest.json", "log.txt"]
    for name in theirs:
        (saves / name).write_text("mine")
    draft = shutil.copytree(elsewhere, saves / ".saving-0123456789abcdef")  # As a crash left it, long ago.
    for path in (*draft.iterdir(), draft):
        os.utime(path, (0, 0))

    with trained() as (run, _, _):
        run.load(saves / "save-000002")
        run.save(saves, keep=9)
    with trained() as (run, _, _):
        run.load(saves)
        for _ in range(2):
            run.save(saves, keep=2)

    ours = [f"save-00000{n}/{name}" for n in (5, 6) for name in ("manifest.json", "rank-00000.safetensors")]
    assert {str(path.relative_to(saves)) for path in saves.rglob("*") if path.is_file()} == {*theirs, *ours}
    assert not (saves / "save-000002").exists()
    assert len(list(elsewhere.iterdir())) == 3


@on(["shm", "gloo"], [2])
@pytest.mark.parametrize("background", [False, True])
def test_a_disk_that_fills_up_on_one_rank_costs_only_that_save(crew, background, tmp_path):
    def script(comm):
        with trained() as (run, _, _):
            run.save(tmp_path, {"step": 1}, background=background, keep=1)
            run.load(tmp_path)
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000 if comm.rank else limits[0], limits[1]))

            def save_and_wait():
                run.save(tmp_path, {"step": 2}, background=background, keep=1)
                run.load(tmp_path)

            with pytest.raises(sw.CheckpointError, match=r"Cannot save to .*File too large.*Seen by rank 1"):
                save_and_wait()
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert run.load(tmp_path) == {"step": 1}

    crew.run(script)

    assert os.listdir(tmp_path) == ["save-000001"]


def test_ranks_that_share_no_folder_are_told(tmp_path):
    def script(comm):
        with trained() as (run, _, _), pytest.raises(sw.CheckpointError, match="file system that they share"):
            run.save(tmp_path / str(comm.rank))

    on_threads(2, script)

    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_ranks_that_find_different_checkpoints_are_told(saves):
    def script(comm):
        with trained() as (run, _, _), pytest.raises(sw.CheckpointError, match="different checkpoints"):
            run.load(saves / f"save-00000{comm.rank + 1}")

    on_threads(2, script)


def test_saving_on_rank_0_alone_is_a_mismatch_and_no_hang(tmp_path):
    def script(comm):
        with trained() as (run, _, _), pytest.raises(sw.CollectiveMismatch, match=r"save\(\)"):
            run.save(tmp_path) if comm.rank == 0 else run.full_state_dict()

    on_threads(2, script)


def test_mistakes_in_the_call_are_explained(saves):
    def inside_gathered(run):
        with run.gathered():
            run.save(saves)

    mistakes = {
        "keep must be a positive integer": lambda run: run.save(saves, keep=0),
        "state must be a dict": lambda run: run.save(saves, [1]),
        "must name a folder": lambda run: run.save(""),
        "knows no store": lambda run: run.save("nowhere://bucket/ckpt"),
        "is itself a checkpoint": lambda run: run.save(saves / "save-000001"),
        "state/a/0 is a lock": lambda run: run.save(saves, {"a": [threading.Lock()]}),
        "inside run.gathered": inside_gathered,
        "outside loss_fn": lambda run: run.backward(lambda *_: run.load(saves), torch.ones(1)),
    }
    with trained() as (run, _, _):
        for match, mistake in mistakes.items():
            with pytest.raises(sw.UsageError, match=match):
                mistake(run)

    assert sorted(os.listdir(saves)) == ["save-000001", "save-000002"]

"""A save is committed by its manifest, which also works on a mounted bucket."""

import errno
import io
import os
import shutil
import warnings

import pytest

import shardwise as sw
from shardwise.checkpoint import folder as folders
from shardwise.checkpoint.load import open_newest
from shardwise.checkpoint.save import Save
from tests.checkpoint.legs import on_threads
from tests.checkpoint.test_shared_folders import job, start


def refuse(*_, **__):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """As Mountpoint for S3: nothing is renamed or linked, and only new files are written."""
    opening = io.open

    def open_new(path, mode="r", *rest, **options):
        if str(path).startswith(str(tmp_path)) and set(mode) & set("wa+") and os.path.exists(path):
            refuse()
        return opening(path, mode, *rest, **options)

    monkeypatch.setattr(io, "open", open_new)
    for name in ("rename", "replace", "link", "symlink"):
        monkeypatch.setattr(os, name, refuse)
    return tmp_path


def test_saves_and_pruning_rename_nothing(bucket):
    on_threads(2, lambda _: job(bucket, "a", 3, keep=2))

    assert sorted(os.listdir(bucket)) == ["save-000002", "save-000003"]
    assert job(bucket, "", 0, load=bucket) == "a3"


def test_a_bucket_that_allows_no_deleting_takes_saves(bucket, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(sw.ShardwiseWarning, match="could not be removed"):  # noqa: PT031
        patch.setattr(os, "unlink", refuse)
        job(bucket, "a", 2, keep=1)

    assert job(bucket, "", 0, load=bucket) == "a2"


def test_a_job_gives_way_to_a_marker_whose_folder_it_cannot_see(tmp_path, monkeypatch):
    """On a bucket, a folder with no files exists only on the host that created it."""
    rival, flush = tmp_path / f".saving-000001.{'0' * 16}-{'f' * 16}-1", folders.flush_folder
    monkeypatch.setattr(folders, "flush_folder", lambda folder: (rival.touch(), flush(folder)))

    job(tmp_path, "a", 1)

    assert sorted(os.listdir(tmp_path)) == [rival.name, "save-000002"]


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_crash_at_any_point_leaves_the_old_checkpoint_or_the_new(tmp_path, monkeypatch, earlier):
    """The folder is copied at each flush and removal, and once more with half of a new manifest."""
    folder, moments = tmp_path / "ckpt", []

    def copying(function):
        def call(*given, **options):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            manifest = folder / f"save-{earlier + 1:06}/manifest.json"
            if manifest.exists() and list(folder.glob(".saving-*")):
                moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
                os.truncate(moments[-1] / manifest.relative_to(folder), manifest.stat().st_size // 2)
            return function(*given, **options)

        return call

    with start() as run:
        for _ in range(earlier):
            run.save(folder, {"of": "old"})
        with monkeypatch.context() as patch:
            for name in ("fsync", "unlink", "rmdir"):
                patch.setattr(os, name, copying(getattr(os, name)))
            run.save(folder, {"of": "new"}, keep=1)

    monkeypatch.setattr(folders.psutil, "pid_exists", lambda _: False)
    found = set()
    for moment in moments:
        with start() as run, warnings.catch_warnings(action="error"):
            found.add((run.load(moment, missing_ok=True) or {}).get("of"))
            run.save(moment, {"of": "next"}, keep=1)
            assert run.load(moment) == {"of": "next"}
        assert len(os.listdir(moment)) == 1
    assert found == {"old" if earlier else None, "new"}


def test_an_error_while_pruning_does_not_discard_the_save(tmp_path, monkeypatch):
    monkeypatch.setattr(folders.History, "saved", lambda *_: 1 / 0)
    with pytest.raises(sw.CheckpointError, match="ZeroDivisionError"):
        job(tmp_path, "a", 1)

    assert open_newest(tmp_path).path.name == "save-000001"


def test_a_rank_that_outlived_its_job_cannot_write_into_a_later_save(tmp_path):
    given_up = folders.Draft.begin(tmp_path)
    given_up.discard()
    job(tmp_path, "a", 1)

    assert not given_up.join()
    given_up.discard()
    assert job(tmp_path, "", 0, load=given_up.path) == "a1"


def test_a_background_save_that_loses_a_rank_says_so_in_plain_words(tmp_path, monkeypatch):
    write = Save.write
    monkeypatch.setattr(Save, "write", lambda save, comm: comm.rank or write(save, comm))
    words = r"in the background, failed\. rank 1 died or left while rank 0 waited in save\(\)\. Look"

    def script(_):
        with start() as run:
            run.save(tmp_path, background=True)

    with pytest.warns(sw.ShardwiseWarning, match=words), pytest.raises(sw.RankLost, match=words):
        on_threads(2, script)

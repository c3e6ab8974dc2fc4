"""A manifest whose checksum matches, but whose contents make no sense, is damage too."""

import json
import shutil

import pytest
import torch

import shardwise as sw
from shardwise.checkpoint.load import Checkpoint, open_newest
from shardwise.checkpoint.manifest import Damage, Manifest, read_manifest
from shardwise.checkpoint.plan import BoxRun, PlannedTensor, SavePlan
from shardwise.checkpoint.shard_file import ShardFile
from tests.checkpoint.legs import assert_same, edited_manifest, trained
from tests.checkpoint.test_files import FORMAT_1

SHARD, RUN = ShardFile(16, 8, 0, b"1234"), BoxRun((2,), (0, 0), ((2, (1, 2)),))
TENSOR = PlannedTensor("float32", (4,), 0)


def written(folder, shard=SHARD, run=RUN, tensor=TENSOR):
    manifest = Manifest([shard] * 2, SavePlan([(run,)], {"w": tensor}), {"step": 1})
    manifest.write(folder)
    return manifest


def test_a_manifest_comes_back_equal(tmp_path):
    manifest = written(tmp_path)
    found = read_manifest(tmp_path)
    assert (found.shards, found.values) == (manifest.shards, manifest.values)
    assert found.pieces("w", [((0,), (4,))]) == [(0, 8, (0,), (2,)), (1, 8, (2,), (2,))]
    assert found.pieces("w", [((2,), (1,))]) == [(1, 8, (2,), (2,))]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"shard": ShardFile(16, 8, 0, b"")}, "lacks checksums"),
        ({"shard": ShardFile("16", 8, 0, b"1234")}, r"shards\[0\]"),
        ({"shard": ShardFile(16, 8, 9, b"1234")}, "record is out of bounds"),
        ({"shard": ShardFile(7, 0, 0, b"1234")}, "larger than the files"),
        ({"tensor": PlannedTensor("float32", (4,), 1)}, "has no layout"),
        ({"tensor": PlannedTensor("float32", (4,), 0, 1)}, "out of bounds"),
        ({"run": RUN._replace(first=(-1, 0))}, "layouts"),
        ({"run": RUN._replace(first=(0, 1))}, "out of bounds"),
        ({"run": RUN._replace(first=(0, 0, 0))}, "out of bounds"),
        ({"run": RUN._replace(repeats=((2, (-1, 2)),))}, "out of bounds"),
        ({"run": RUN._replace(repeats=((2**40, (0, 0)),))}, "do not add up"),
        ({"run": RUN._replace(size=(1,))}, "do not add up"),
    ],
)
def test_senseless_contents_are_named(change, words, tmp_path):
    written(tmp_path, **change)
    with pytest.raises(Damage, match=f"manifest.json is malformed .*{words}"):
        read_manifest(tmp_path)


def test_pieces_that_do_not_fill_their_file_are_not_read(tmp_path):
    written(tmp_path, shard=ShardFile(16, 4, 0, b"1234"))
    with pytest.raises(sw.CheckpointError, match="do not fill rank-00000"):
        Checkpoint(tmp_path, read_manifest(tmp_path)).read("w")


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        (0, 2, "out of bounds"),
        (0, -1, "pieces"),
        (1, 5600, "out of bounds"),
        (1, 8.0, "pieces"),
        (2, [2], "out of bounds"),
        (2, [0, 0], "out of bounds"),
        (3, [1], "do not add up"),
    ],
)
def test_senseless_pieces_of_format_1_are_named(field, value, words, tmp_path):
    path = shutil.copytree(FORMAT_1 / "save-000001", tmp_path / "old")
    with edited_manifest(path) as contents:
        contents["tensors"]["model/bias"]["pieces"][0][field] = value
    with pytest.raises(Damage, match=f"manifest.json is malformed .*{words}"):
        read_manifest(path)


def test_the_order_of_the_manifests_keys_moves_no_tensor(tmp_path):
    """The checksum does not cover that order."""
    with trained() as (run, _, _):
        run.save(tmp_path, {"z": torch.rand(3), "a": torch.rand(3)})
    before, path = open_newest(tmp_path), tmp_path / "save-000001/manifest.json"
    document = json.loads(path.read_text(), object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    path.write_text(json.dumps(document))
    after = open_newest(tmp_path)

    assert_same(*({name: each.read(name) for name in each.metas} for each in (before, after)))

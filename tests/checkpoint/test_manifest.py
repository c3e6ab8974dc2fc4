"""A manifest whose checksum matches, but whose contents make no sense, is damage too."""

import pytest
import torch

from shardwise.checkpoint.manifest import Damage, Manifest, Piece, ShardFile, TensorEntry
from shardwise.checkpoint.tensors import TensorMeta

SHARD, PIECE = ShardFile(24, [7]), Piece(0, 8, (0,), (4,))


def written(folder, shard=SHARD, piece=PIECE):
    manifest = Manifest([shard], {"w": TensorEntry(TensorMeta(torch.float32, (4,)), [piece])}, {"step": 1})
    manifest.write(folder)
    return manifest


def test_a_manifest_comes_back_equal(tmp_path):
    manifest = written(tmp_path)
    found = Manifest.read(tmp_path)
    assert (found.shards, found.tensors, found.values) == (manifest.shards, manifest.tensors, manifest.values)
    assert '"shards":[{"bytes":24,"crc32":[7]}]' in (tmp_path / "manifest.json").read_text()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"shard": ShardFile(24, [])}, "lacks checksums"),
        ({"shard": ShardFile("24", [7])}, r"shards\[0\].bytes"),
        ({"piece": PIECE._replace(rank=1)}, "out of bounds"),
        ({"piece": PIECE._replace(rank=-1)}, "pieces"),
        ({"piece": PIECE._replace(offset=9)}, "out of bounds"),
        ({"piece": PIECE._replace(offset=8.0)}, "pieces"),
        ({"piece": PIECE._replace(start=(1,))}, "out of bounds"),
        ({"piece": PIECE._replace(start=(0, 0))}, "out of bounds"),
        ({"piece": PIECE._replace(size=(3,))}, "do not add up"),
    ],
)
def test_senseless_contents_are_named(change, words, tmp_path):
    written(tmp_path, **change)
    with pytest.raises(Damage, match=f"manifest.json is malformed .*{words}"):
        Manifest.read(tmp_path)

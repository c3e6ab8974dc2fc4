"""Any box of a stored tensor is read, without much else."""

import itertools

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardwise as sw
from shardwise.checkpoint import safetensors
from shardwise.init import WeightSource
from tests.allocator import measured_peak
from tests.checkpoint.legs import assert_same, on_threads

PARTS = [slice(None), slice(1, 3), slice(2, 99), slice(2, 2)]


def stored(folder, tensor):
    save_file({"x": tensor}, folder / "x.safetensors")
    return safetensors.read_header(folder / "x.safetensors").tensors["x"]


@pytest.mark.parametrize(("block", "gap"), [(1 << 20, 1 << 20), (1 << 20, 4), (200, 30), (8, 1 << 20)])
def test_any_box_is_read_in_any_type(tmp_path, monkeypatch, block, gap):
    monkeypatch.setattr(safetensors, "BLOCK", block)
    monkeypatch.setattr(safetensors, "_WORTH_A_SEEK", gap)
    tensor = torch.arange(100.0).view(5, 4, 5)
    source = stored(tmp_path, tensor)

    for dims, dtype in itertools.product(range(4), (torch.float32, torch.float64)):
        for index in itertools.product(PARTS, repeat=dims):
            assert_same(source.read(index, dtype), tensor[index].to(dtype))


@pytest.mark.parametrize(
    "index", [(slice(1, 2),), (slice(None), slice(256, 512)), (*PARTS[:1] * 2, PARTS[1])]
)
def test_a_box_takes_little_memory_beside_its_own(tmp_path, monkeypatch, index):
    monkeypatch.setattr(safetensors, "BLOCK", 1 << 16)
    tensor = torch.rand(2, 1024, 512)
    source = stored(tmp_path, tensor)

    assert measured_peak(lambda: source.read(index)) <= tensor[index].nbytes + (1 << 17)


def test_long_gaps_are_not_read(tmp_path, monkeypatch):
    source, sizes, memory_of = stored(tmp_path, torch.rand(2, 1024, 64)), [], safetensors.memory_of
    monkeypatch.setattr(safetensors, "memory_of", lambda part: sizes.append(part.nbytes) or memory_of(part))

    box = source.read((slice(None), slice(256, 512)))

    assert sum(sizes) == box.nbytes


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path):
    source = stored(tmp_path, torch.ones(4))
    stored(tmp_path, torch.zeros(5))

    with pytest.raises(sw.CheckpointError, match="changed while it was being loaded"):
        source.read()


@pytest.mark.parametrize("origin", ["built", "init", "weights"])
def test_first_values_come_as_any_box(tmp_path, origin):
    values = torch.arange(24.0).view(4, 6)
    save_file({"weight": values}, tmp_path / "model.safetensors")

    def script(comm):
        model = nn.Linear(6, 4, bias=False)
        model.weight.data = values.clone() if origin == "built" else torch.zeros(4, 6)
        init = (lambda module: module.weight.copy_(values)) if origin == "init" else None
        source = WeightSource(model, tmp_path if origin == "weights" else None, init, 0, comm)
        return source.take(model.weight, (slice(None), slice(3 * comm.rank, 3 * comm.rank + 3)))

    boxes = on_threads(2, script)

    assert_same(torch.cat(boxes, dim=1), values)
    assert all(box.is_contiguous() and box.untyped_storage().nbytes() == box.nbytes for box in boxes)

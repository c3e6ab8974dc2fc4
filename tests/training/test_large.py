"""A model whose state no rank could hold, with each rank's memory as the kernel counts it."""

import re
import resource
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import shardwise as sw

RANKS, DEPTH, VOCABULARY, LENGTH = 4, 24, 8192, 4
STATE_BYTES = 16  # A weight, its gradient and AdamW's two moments.


class Transformer(nn.Module):
    def __init__(self, width, depth=DEPTH):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, batch_first=True) for _ in range(depth))
        )
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, ids):
        return self.head(self.blocks(self.embedding(ids)))


def on_meta(*sizes):
    with torch.device("meta"):
        return Transformer(*sizes)


def loss_fn(model, ids):
    return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())


def status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1])


def life(model, strategy, folder, rank):
    """Yields the name of each phase as it ends."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    with sw.distribute(model, optimizer, strategy, seed=0) as run:
        yield "start-up"
        losses = []
        for _ in range(2):
            optimizer.zero_grad()
            losses.append(run.backward(loss_fn, torch.arange(LENGTH)[None] + rank))
            optimizer.step()
        assert losses[1] < losses[0]
        yield "training"
        run.save(folder / "checkpoint")
        yield "save"
        run.export(folder / "export")
        yield "export"
        run.load(folder / "checkpoint")
        yield "load"


def train_under_cap(comm, width, strategy, allowance, folder):
    """The interpreter's memory, and the high-water mark after each phase."""
    # What a run takes whatever the model's size: code, threads and their buffers.
    list(life(on_meta(8, 1), strategy, folder / "tiny", comm.rank))
    # The cap is on addresses, of which aligning a tensor to huge pages takes more than it touches.
    interpreter, cap = status("VmRSS"), status("VmData") + allowance * 3 // 2
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    return interpreter, {
        phase: status("VmHWM") for phase in life(on_meta(width), strategy, folder, comm.rank)
    }


def load_weights(comm, width, folder):
    """What the rank's high-water mark rises by, and the bytes that it reads."""
    sw.distribute(on_meta(8, 1), weights=folder / "tiny" / "export").close()
    model, before, read = on_meta(width), status("VmRSS"), psutil.Process().io_counters().read_chars
    with sw.distribute(model, weights=folder / "export"):
        return status("VmHWM") - before, psutil.Process().io_counters().read_chars - read


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # pytest would keep up to 11 GB.


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("width", [480, 1536], ids=["74M", "705M"])
def test_no_rank_ever_holds_much_more_than_its_share(width, folder):
    model = on_meta(width)
    count = sum(parameter.numel() for parameter in model.parameters())
    share = count * STATE_BYTES // RANKS
    unit = max(sum(p.nbytes for p in block.parameters()) for block in (model.blocks[0], model.head))
    activations = 4 * LENGTH * (32 * width * DEPTH + 4 * VOCABULARY)
    allowance = int(1.2 * share) + 2 * unit + activations
    if psutil.virtual_memory().available < RANKS * (allowance + 2**29):
        pytest.skip(f"needs {RANKS * (allowance + 2**29) / 1e9:.0f} GB of free memory")
    if shutil.disk_usage(folder).free < 1.1 * count * STATE_BYTES:  # The checkpoint and the export.
        pytest.skip(f"needs {1.1 * count * STATE_BYTES / 1e9:.0f} GB of free disk")

    for interpreter, marks in sw.spawn(
        lambda c: train_under_cap(c, width, "zero3", allowance, folder), RANKS, "gloo"
    ):
        above = {phase: round((mark - interpreter) / 1e6) for phase, mark in marks.items()}
        limits = f"share {share / 1e6:.0f}, bound {allowance / 1e6:.0f}, interpreter {interpreter / 1e6:.0f}"
        print(f"{limits} MB: {above}")
        assert marks["start-up"] - interpreter < count * 4 / 2
        assert max(marks.values()) - interpreter <= allowance

    for risen, read in sw.spawn(lambda comm: load_weights(comm, width, folder), RANKS, "gloo"):
        print(f"weights=: {risen / 1e6:.0f} MB held, {read / 1e6:.0f} MB read")
        assert max(risen, read) < 1.2 * count * 4 / RANKS

    # A replica is as large on two ranks as on four, and the cap stops it long before it is whole.
    with pytest.raises(RuntimeError, match="allocate memory"):
        sw.spawn(lambda comm: train_under_cap(comm, width, "ddp", allowance, folder / "ddp"), 2, "gloo")

"""The demo: a small transformer, its text and its training loop, on the public interface alone."""

import itertools
import string
import sys
import textwrap
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

import shardwise as sw
from shardwise._utils.host import own_memory
from shardwise._utils.units import format_bytes
from shardwise.comm.launchers import started_by_mpi
from shardwise.errors import ShardwiseError
from shardwise.tools.ranks import check_size


def run_demo(ranks: int | None, strategy: str | None, backend: str | None, steps: int) -> None:
    torch.manual_seed(0)
    training_set, validation_set = datasets()
    model = TinyGPT()
    optimizer = make_optimizer(model)

    with sw.distribute(model, optimizer, strategy, backend=backend) as run:
        check_size(ranks, run.world_size)
        _print_header(run, model, training_set)
        before = validate(run, validation_set)
        last = _print_progress(run, train(run, optimizer, training_set, steps), steps)
        _print_summary(run, last, before, validate(run, validation_set))
        with run.gathered():
            _print_sample(run, sample(model, run.device))


# --- The text: Python's reference manual, which comes with the interpreter, as characters to predict ---

ALPHABET = "\n " + string.ascii_letters + string.digits + string.punctuation
CONTEXT = 64

_TOKENS = {character: token for token, character in enumerate(ALPHABET)}
_PLAIN = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")
_HELD_OUT = 20  # One paragraph in so many.


def datasets() -> tuple[Tensor, Tensor]:
    """Rows to train on and rows to validate on, each of `CONTEXT` tokens and the one that follows."""
    training, validation = ("\n\n".join(part) for part in paragraphs())
    return _rows(training), _rows(validation)


def paragraphs() -> tuple[list[str], list[str]]:
    """Those to train on, and those held out."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ShardwiseError(
            "The demo's text is the standard library's pydoc_data, which this Python was packaged without. "
            "Install the full standard library, or use another Python."
        ) from None
    # Topics overlap. A paragraph that came twice could be both trained on and validated on.
    unique = list(dict.fromkeys(each for name in sorted(topics) for each in topics[name].split("\n\n")))
    return [each for index, each in enumerate(unique) if index % _HELD_OUT], unique[::_HELD_OUT]


def encode(text: str) -> Tensor:
    """Typographic quotes and dashes become plain ones. The few other characters beyond ASCII are dropped."""
    return torch.tensor([_TOKENS[each] for each in text.translate(_PLAIN) if each in _TOKENS])


def decode(tokens: Tensor) -> str:
    return "".join(ALPHABET[token] for token in tokens.tolist())


def _rows(text: str) -> Tensor:
    return encode(text).unfold(0, CONTEXT + 1, CONTEXT)


# --- The model ---


class TinyGPT(nn.Module):
    """A small decoder-only transformer. It is plain PyTorch, and knows nothing of ranks."""

    def __init__(self, width: int = 96, layers: int = 3, heads: int = 3) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(ALPHABET), width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, len(ALPHABET))

    def forward(self, tokens: Tensor) -> Tensor:
        """For each position, the logits of the token that follows it."""
        logits: Tensor = self.head(self.norm(self.blocks(self.embedding(tokens))))
        return logits


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(width), Attention(width, heads))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        output: Tensor = x + self.mlp(x)
        return output


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(_rotate(query), _rotate(key), value, is_causal=True)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output


def _rotate(x: Tensor) -> Tensor:
    """Rotary positions (Su et al., 2021). Unlike learned ones, they are of use from the first step."""
    first, second = x.chunk(2, dim=-1)
    length, pairs = first.shape[-2:]
    speeds = 100.0 ** -(torch.arange(pairs, device=x.device) / pairs)
    angles = torch.arange(length, device=x.device)[:, None] * speeds
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


# --- Training, validation and sampling, on whatever `Run` the model was distributed with ---

BATCH_SIZE = 32


class StepStats(NamedTuple):
    number: int
    loss: float
    tokens_per_second: float
    """Over all ranks and all steps so far."""


def make_optimizer(model: nn.Module) -> Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=7e-3, betas=(0.9, 0.95), fused=True)


def next_token_loss(model: nn.Module, rows: Tensor) -> Tensor:
    return functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


def train(run: sw.Run, optimizer: Optimizer, dataset: Tensor, steps: int) -> Iterator[StepStats]:
    """Takes `steps` steps, over as many epochs as that needs, and yields after each."""
    batches = run.batches(dataset, BATCH_SIZE, shuffle=True, drop_last=True)
    epochs = itertools.chain.from_iterable(itertools.repeat(batches))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _rate(step, steps))
    started = time.perf_counter()
    for number, batch in enumerate(itertools.islice(epochs, steps), start=1):
        loss = run.backward(next_token_loss, batch)
        run.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield StepStats(number, loss.item(), number * BATCH_SIZE * CONTEXT / (time.perf_counter() - started))


def validate(run: sw.Run, dataset: Tensor) -> float:
    return run.evaluate(next_token_loss, run.batches(dataset, BATCH_SIZE)).item()


@torch.no_grad()
def sample(model: nn.Module, device: torch.device, prompt: str = "The ", length: int = 200) -> str:
    """`prompt` and what the model writes after it. Call it inside `run.gathered()`."""
    generator = torch.Generator(device).manual_seed(0)
    tokens = encode(prompt).to(device)
    for _ in range(length):
        logits = model(tokens[None, -CONTEXT:])[0, -1]
        choice = torch.multinomial((logits / 0.6).softmax(-1), 1, generator=generator)
        tokens = torch.cat([tokens, choice])
    return decode(tokens)


def _rate(step: int, steps: int) -> float:
    """Rises over the first 5% of the run, holds, and falls to zero over the last 40%."""
    return min((step + 1) / (0.05 * steps), 1.0, (steps - step) / (0.4 * steps))


# --- Output. Every rank makes these calls, and only rank 0 prints. ---

_LINES = 10  # Of losses, however many steps there are.


def _print_header(run: sw.Run, model: nn.Module, dataset: Tensor) -> None:
    parameters = sum(parameter.numel() for parameter in model.parameters())
    ranks = "1 rank" if run.world_size == 1 else f"{run.world_size} ranks"
    _field(run, "model", f"a transformer of {parameters:,} parameters")
    _field(run, "text", f"{len(dataset) * CONTEXT:,} characters of Python's reference manual")
    _field(run, "job", f"{ranks} on {run.device.type}, backend {run.comm.backend}")
    _field(run, "plan", f"{run.plan}\n")


def _print_progress(run: sw.Run, steps: Iterator[StepStats], total: int) -> StepStats:
    """Takes all the steps, and returns the last. Prints a line now and then, above a bar on a terminal."""
    # mpirun gives its ranks a terminal even when its own output is piped.
    has_bar = run.rank == 0 and sys.stdout.isatty() and not started_by_mpi()
    for step in _with_bar(steps, total) if has_bar else steps:
        if step.number in (1, total) or step.number % -(-total // _LINES) == 0:
            run.print(f"step {step.number:>{len(str(total))}}/{total}  {_figures(step)}")
    return step


def _print_summary(run: sw.Run, last: StepStats, loss_before: float, loss_after: float) -> None:
    run.print()
    _field(run, "validation", f"loss {loss_after:.3f}, from {loss_before:.3f} before training")
    _field(run, "speed", f"{last.tokens_per_second:,.0f} tokens/s")
    _field(run, "memory", _memory(run))


def _print_sample(run: sw.Run, sample: str) -> None:
    run.print("\nThe model writes:\n")
    for line in filter(str.strip, sample.splitlines()):
        run.print(textwrap.fill(line, 78, initial_indent="    ", subsequent_indent="    "))


def _with_bar(steps: Iterator[StepStats], total: int) -> Iterator[StepStats]:
    columns = BarColumn(24), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    with Progress(*columns, console=Console(highlight=False), transient=True) as progress:
        progress.console.show_cursor()  # A rank that is killed could not bring it back.
        task = progress.add_task("", total=total)
        for step in steps:
            progress.update(task, completed=step.number, description=_figures(step))
            yield step


def _figures(step: StepStats) -> str:
    return f"loss {step.loss:.3f}  {step.tokens_per_second:>7,.0f} tokens/s"


def _memory(run: sw.Run) -> str:
    run.comm.barrier()  # A page's share depends on who else has it mapped, so all measure at one moment.
    size, measure = own_memory()
    if run.device.type == "cuda":
        size, measure = torch.cuda.max_memory_allocated(run.device), "peak on the GPU"
    sizes = run.comm.exchange(size)
    if run.comm.backend == "threads":
        return f"{format_bytes(size)} for the one process of all ranks ({measure})"
    return f"{', '.join(map(format_bytes, sizes))} per rank ({measure})"


def _field(run: sw.Run, name: str, value: str) -> None:
    run.print(f"{name:<12}{value}")

import collections
import functools
import itertools
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler

import shardwise as sw
from shardwise.data.collate import Collator
from shardwise.data.sampler import shuffled
from tests.data.helpers import Stream, batches, errors_on, joined, lists, on_ranks, saved, seeded


def two_epochs(source):
    while source.epoch < 2:
        yield from source


@pytest.mark.slow
@seeded
@given(
    st.integers(1, 40), st.integers(1, 9), st.data(), st.integers(-5, 2**70), st.sampled_from([None, 0, 3])
)
def test_any_world_resumes_any_other_with_the_same_global_batches(size, batch_size, data, seed, workers):
    kind = data.draw(st.sampled_from(["in order", "shuffled", "stream"]))
    dataset = Stream(range(size)) if kind == "stream" else range(size)

    def collate(samples):
        assert samples
        return torch.tensor(samples)

    options = {"shuffle": kind == "shuffled", "seed": seed, "collate_fn": collate, "workers": workers}
    expected = lists(two_epochs(batches(dataset, batch_size, **options)))
    steps = -(-size // batch_size)
    for epoch in (expected[:steps], expected[steps:]):
        assert sorted(itertools.chain(*epoch)) == list(range(size))
    stop = data.draw(st.integers(0, 2 * steps))

    def begin(comm):
        source = batches(dataset, batch_size, comm, **options)
        return lists(itertools.islice(two_epochs(source), stop)), saved(source)

    def resume(comm):
        source = batches(dataset, batch_size, comm, **options)
        source.load_state_dict(states[0])
        return lists(two_epochs(source))

    shares, states = zip(*on_ranks(data.draw(st.integers(1, 4)), begin), strict=True)
    assert all(state == states[0] for state in states)
    assert (states[0]["epoch"], states[0]["step"]) == divmod(stop, steps)
    assert joined(shares) + joined(on_ranks(data.draw(st.integers(1, 4)), resume)) == expected


@pytest.mark.parametrize("dataset", [range(7), Stream(range(7))])
def test_position_counts_batches_handed_out(dataset):
    source = batches(dataset, 2, drop_last=True, workers=2)
    assert next(iter(source)).tolist() == [0, 1]
    assert lists(source.whole_epoch()) == [[0, 1], [2, 3], [4, 5]]
    assert [(batch.tolist(), source.epoch) for batch in source] == [([2, 3], 0), ([4, 5], 1)]
    assert (len(list(source)), source.epoch) == (3, 2)
    next(iter(source))
    source.epoch = 5
    assert (len(list(source)), source.epoch) == (3, 6)


def test_shuffles_are_uniform_and_need_no_table():
    orders = collections.Counter(tuple(shuffled(range(4), 4, 0, epoch)) for epoch in range(1200))
    assert len(orders) == 24
    assert sum((count - 50) ** 2 / 50 for count in orders.values()) < 50  # χ² with 23 degrees, at p = 0.001.
    assert len(set(shuffled(range(100), 10**12, 0, 0) + shuffled(range(100), 10**12, 1, 0))) == 200
    everything = shuffled(range(9000), 9000, 0, 0)
    assert sorted(everything) == list(range(9000))
    assert shuffled(range(8000, 8400), 9000, 0, 0) == everything[8000:8400]


def test_resuming_deep_in_a_huge_epoch_reads_nothing_before_it():
    class Huge:
        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            reads.append(index)
            return index

    reads = []
    source = batches(Huge(), 4, shuffle=True, workers=0)
    next(iter(source))
    source.load_state_dict(saved(source) | {"step": 10**11, "place": {"steps": 10**11}})
    assert (
        next(iter(source)).tolist() == reads[4:] == shuffled(range(4 * 10**11, 4 * 10**11 + 4), 10**12, 0, 0)
    )


@pytest.mark.parametrize(
    "change", [{"dataset": range(12)}, {"batch_size": 3}, {"seed": 1}, {"shuffle": False}], ids=str
)
def test_another_order_may_take_over_only_between_epochs(change):
    options = {"dataset": range(11), "batch_size": 4, "shuffle": True}
    source, other = batches(**options), batches(**options | change)
    next(iter(source))
    with pytest.raises(sw.UsageError, match="saved in mid-epoch"):
        other.load_state_dict(saved(source))
    list(source)
    other.load_state_dict(saved(source))
    assert other.epoch == 1


def global_batches(dataset, batch_size, **options):
    return sw.distribute(torch.nn.Linear(1, 1)).batches(dataset, batch_size, **options)


@pytest.mark.parametrize("wrap", [list, Stream])
def test_a_global_batch_is_padded_as_on_one_device(wrap):
    def pad(samples):
        return torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)

    samples = [torch.ones(1), torch.ones(3)]
    found = on_ranks(3, lambda _: lists(global_batches(wrap(samples), 2, collate_fn=pad)))
    assert found == [[pad(samples).tolist()]] * 3


def test_large_batches_stack_like_small_ones():
    samples = [{"x": torch.full((1 << 20,), row, dtype=torch.bfloat16), "name": str(row)} for row in range(3)]
    (batch,) = batches(samples, 3)
    assert torch.equal(batch["x"], torch.stack([sample["x"] for sample in samples]))
    assert batch["name"] == ["0", "1", "2"]


def test_a_batchs_memory_is_used_again_only_when_nothing_views_it():
    samples = torch.arange(8.0)[:, None].expand(8, 1 << 20)
    assert [view.item() for view in [batch[0, :1].numpy() for batch in batches(samples, 1)]] == list(range(8))
    assert len({batch.data_ptr() for batch in batches(samples, 1)}) <= 3


class Flawed:
    def __init__(self, size, bad):
        self.size, self.bad = size, bad

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("bad sector")
        return index


@pytest.mark.slow
@seeded
@given(st.sets(st.integers(0, 11), max_size=11), st.integers(1, 5), st.integers(1, 4), st.booleans())
def test_skipping_keeps_the_ranks_in_step(bad, batch_size, ranks, is_global):
    def read(comm):
        make = global_batches if is_global else functools.partial(batches, comm=comm)
        source = make(Flawed(12, bad), batch_size, on_error="skip")
        return lists(source), source.skipped, source.epoch

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        shares, counts, epochs = zip(*on_ranks(ranks, read), strict=True)
    whole = [[i for i in range(12)[at : at + batch_size] if i not in bad] for at in range(0, 12, batch_size)]
    for found in shares if is_global else [joined(shares)]:
        assert found == [batch for batch in whole if batch]
    assert (sum(counts), set(epochs)) == (len(bad), {1})
    assert any("bad sector" in str(warning.message) for warning in caught) == bool(bad)


@pytest.mark.filterwarnings("ignore::shardwise.ShardwiseWarning")
@pytest.mark.parametrize("step", [0, 9, 11])
def test_a_batch_that_only_one_rank_loses_is_an_error_on_all(step):
    def read(comm):
        dataset = Flawed(24, {2 * step, 2 * step + 1} if comm.rank else ())  # As when a host's storage fails.
        list(batches(dataset, 2, comm, on_error="skip"))

    for error in errors_on(2, read):
        assert f"batch {step} could be read on rank 1, though" in error


@pytest.mark.parametrize(
    ("dataset", "sharded"), [(range(6), False), (Stream(range(6)), False), (DataLoader(range(6), 2), True)]
)
def test_a_batch_of_none_is_refused_and_does_not_end_the_epoch(dataset, sharded):
    def collate(samples):
        return None if 2 in samples else torch.tensor(samples)

    if sharded:
        dataset.collate_fn = collate
    with pytest.raises(sw.UsageError, match="collate_fn gave None"):
        list(batches(dataset, 2, collate_fn=collate, sharded=sharded))


@pytest.mark.parametrize("form", [torch.tensor, lambda indices: {"x": torch.tensor(indices)}])
def test_a_getitems_that_gives_a_whole_batch_is_not_taken_for_samples(form):
    dataset = Flawed(4, ())
    dataset.__getitems__ = form
    assert lists(batches(dataset, 2)) == [[0, 1], [2, 3]]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_reach_a_gpu_through_pinned_memory(workers, monkeypatch):
    def collate(samples):
        return {"x": torch.stack(samples), "positions": torch.arange(3).expand(len(samples), 3)}

    def to_device(self, batch, to_device=Collator.to_device):
        assert all(tensor.is_pinned() for tensor in batch.values())
        return to_device(self, batch)

    monkeypatch.setattr(Collator, "to_device", to_device)
    samples, device = torch.randn(32, 1 << 18), torch.device("cuda", torch.cuda.device_count() - 1)
    delivered = list(batches(samples, 4, collate_fn=collate, workers=workers, device=device))
    assert {tensor.device for batch in delivered for tensor in batch.values()} == {device}
    assert torch.equal(torch.cat([batch["x"] for batch in delivered]).cpu(), samples)
    assert delivered[-1]["positions"].tolist() == [[0, 1, 2]] * 4


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_comes_at_its_own_step_and_loses_nothing(workers):
    dataset = Flawed(8, {5})
    source, seen = batches(dataset, 2, workers=workers), []
    with pytest.raises(sw.DataError, match=r"Sample 5 of the Flawed .* OSError: bad sector") as caught:
        seen.extend(batch.tolist() for batch in source)
    assert (seen, type(caught.value.__cause__)) == ([[0, 1], [2, 3]], OSError)
    dataset.bad = ()
    assert lists(source) == [[4, 5], [6, 7]]


@pytest.mark.filterwarnings("ignore::shardwise.ShardwiseWarning")
@pytest.mark.parametrize(
    ("size", "message"), [(5, "Epoch 0 has no batch"), (10**9, "1,000 batches in a row")]
)
def test_skipping_everything_is_an_error(size, message):
    with pytest.raises(sw.DataError, match=message):
        next(iter(batches(Flawed(size, range(size)), 1, on_error="skip")))


class Noisy(Flawed):
    """Its samples differ between ranks only by chance, and so seldom between two readings."""

    def __getitem__(self, index):
        self.readings = getattr(self, "readings", 0) + 1
        return index + self.bad * (self.readings % 7 != 0)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (lambda rank: range(8 + rank), "rank 0 gave size=8, but rank 1 gave size=9"),
        (lambda rank: range(rank, 16, 2), "Sample 0 is not the same on rank 1"),
        (
            lambda rank: torch.utils.data.Subset(Flawed(16, ()), range(rank, 16, 2)),
            "Sample 0 is not the same",
        ),
        (lambda rank: torch.randn(8, 5000, generator=torch.Generator().manual_seed(rank)), "not the same"),
        (lambda rank: torch.full((4, 200_000), rank), "not the same"),
        (lambda rank: [[5, rank, 7]] * 4, "not the same"),
        (lambda rank: [{"text": f"{rank}"}] * 4, "not the same"),
        (lambda rank: Stream(range(rank, 16, 2)), "batch 0 is not the same on rank 1"),
        (lambda rank: Stream(range(40 + 8 * rank)), "ends after 10 batches only on rank 0"),
        (lambda rank: Stream([*range(43), rank]), "batch 10 is not the same"),
    ],
)
def test_ranks_with_different_data_all_get_an_error(dataset, message):
    for error in errors_on(2, lambda comm: list(batches(dataset(comm.rank), 4, comm))):
        assert message in error
        assert "sharded=True" in error


def test_ranks_with_different_settings_get_an_error():
    errors = errors_on(2, lambda comm: list(batches(range(8), 4, comm, seed=comm.rank)))
    assert all("rank 0 gave seed=0, but rank 1 gave seed=1" in error for error in errors)


@pytest.mark.parametrize(
    "dataset", [lambda rank: Noisy(8, rank), lambda rank: torch.linspace(-1, 1, 8) * (1 + 1e-6 * rank)]
)
def test_noise_and_rounding_are_not_taken_for_different_data(dataset):
    assert on_ranks(2, lambda comm: len(list(batches(dataset(comm.rank), 4, comm)))) == [2, 2]


def test_an_indexed_dataset_costs_one_exchange_in_all():
    def read(comm):
        source = batches(range(64), 2, comm)
        if comm.rank == 0:
            assert len(batches(range(3), 2, comm)) == 2  # A rank may do this alone.
        next(iter(source))
        before = comm.bytes_sent
        return len(list(two_epochs(source))), comm.bytes_sent - before

    assert on_ranks(2, read) == [(63, 0)] * 2


def sampler():
    return DistributedSampler(range(4), 2, 0)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (3, {}, "length and an index"),
        ("train.txt", {}, "not a str"),
        ({"train": [1]}, {}, "such as a split"),
        ([1], {"batch_size": 0}, "positive integer"),
        ([1], {"workers": -1}, "workers must be"),
        ([1], {"on_error": "ignore"}, "'raise', 'skip'"),
        (Stream, {}, "not its class"),
        ([1], {"collate_fn": [list]}, r"function of \(samples\), not a list"),
        ([1], {"collate_fn": lambda x, y: 0}, r"not one of \(x, y\)"),
        ([], {}, "gives no batch"),
        ([torch.ones(1), torch.ones(2)], {}, "do not stack"),
        (Stream([1]), {"shuffle": True}, "is a stream"),
        (sampler(), {}, "already split .* DistributedSampler.* sharded=True"),
        (DataLoader(range(4), sampler=sampler()), {}, "already split"),
        (DataLoader(range(4), batch_sampler=sw.data.ShardSampler(4, 1)), {}, "ShardSampler"),
    ],
)
def test_bad_arguments(dataset, options, message):
    with pytest.raises(sw.UsageError, match=message):
        list(batches(dataset, **{"batch_size": 2} | options))

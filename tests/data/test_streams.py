import itertools
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import shardwise as sw
from tests.crew import on
from tests.data.helpers import Stream, batches, errors_on, joined, lists, on_ranks, saved, seeded
from tests.data.test_batches import Flawed


class Counter(IterableDataset):
    """It goes on from its state, and starts afresh once it has run out."""

    def __init__(self, size):
        self.size, self.at, self.reads = size, 0, []

    def __iter__(self):
        while self.at < self.size:
            self.reads.append(self.at)
            self.at += 1
            yield self.at - 1
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def test_a_stream_with_state_is_not_replayed():
    source = batches(Counter(20), 3)
    lists(itertools.islice(source, 4))
    resumed = batches(dataset := Counter(20), 3)
    resumed.load_state_dict(saved(source))
    assert lists(resumed) == [[12, 13, 14], [15, 16, 17], [18, 19]]
    assert dataset.reads == list(range(12, 20))
    assert lists(resumed) == lists(batches(range(20), 3))
    assert lists(source.whole_epoch()) == lists(batches(range(20), 3))
    assert lists(source) == [[12, 13, 14], [15, 16, 17], [18, 19]]


def test_a_replay_in_another_order_is_refused():
    class Shuffler(IterableDataset):
        """Its order depends on how often it was read before, which a restart forgets."""

        def __init__(self):
            self.generator = random.Random(0)

        def __iter__(self):
            return iter(self.generator.sample(range(20), 20))

    list(source := batches(Shuffler(), 4))
    next(iter(source))
    resumed = batches(Shuffler(), 4)
    resumed.load_state_dict(saved(source))
    with pytest.raises(sw.DataError, match=r"repeated or missed.* batches\.epoch = 1"):
        next(iter(resumed))
    resumed.epoch = 1
    assert sorted(itertools.chain(*lists(resumed))) == list(range(20))


@pytest.mark.filterwarnings("error::shardwise.ShardwiseWarning")
def test_a_replay_after_an_error_is_not_taken_for_another_order():
    flawed, seen = Flawed(6, {2}), []
    source = batches(Stream(flawed[index] for index in range(6)), 2)
    with pytest.raises(sw.DataError):
        seen.extend(source)
    resumed = batches(Stream(range(6)), 2)
    resumed.load_state_dict(saved(source))
    assert lists(seen) + lists(resumed) == [[0, 1], [2, 3], [4, 5]]


def test_a_stream_that_has_shrunk_does_not_resume():
    source = batches(Stream(range(20)), 4)
    lists(itertools.islice(source, 3))
    shorter = batches(Stream(range(9)), 4)
    shorter.load_state_dict(saved(source))
    with pytest.raises(sw.UsageError, match=r"12 samples into the epoch, but the stream ends after 9"):
        list(shorter)


def test_endless_and_one_shot_streams():
    assert lists(itertools.islice(batches(itertools.count(), 2), 2)) == [[0, 1], [2, 3]]
    source = batches((sample for sample in range(3)), 2)
    assert source
    assert lists(source) == [[0, 1], [2]]
    with pytest.raises(sw.UsageError, match="only once"):
        list(source)
    with pytest.raises(sw.UsageError, match="unknown length"):
        len(source)


def test_a_stream_skips_errors_unless_they_end_it():
    flawed = Flawed(6, {1, 4})
    with pytest.warns(sw.ShardwiseWarning, match="Sample 1 of the map"):
        assert lists(source := batches(map(flawed.__getitem__, range(6)), 2, on_error="skip")) == [
            [0, 2],
            [3, 5],
        ]
    assert source.skipped == 2
    with pytest.raises(sw.DataError, match="A generator cannot go on"):
        list(batches((flawed[index] for index in range(6)), 2, on_error="skip"))


@pytest.mark.slow
@seeded
@given(
    st.lists(st.integers(0, 30), min_size=2, max_size=3).filter(any),
    st.sampled_from([list, Stream]),
    st.data(),
)
def test_own_streams_of_any_lengths_end_together_and_resume(lengths, wrap, data):
    batch_size = data.draw(st.integers(len(lengths), 7))
    samples = [[{"x": torch.tensor([100 * rank + i])} for i in range(n)] for rank, n in enumerate(lengths)]
    stop = data.draw(st.integers(0, 12))

    def read(comm):
        source, resumed = (
            batches(wrap(samples[comm.rank]), batch_size, comm, sharded=True) for _ in range(2)
        )
        seen = list(itertools.islice(source, stop))
        resumed.load_state_dict(saved(source))
        seen += [] if resumed.epoch else [batch for batch in resumed]  # noqa: C416
        assert resumed.epoch == 1
        assert wrap is Stream or len(source) == len(seen)
        assert all(batch["x"].shape[1:] == (1,) for batch in seen)
        return [batch["x"].flatten().tolist() for batch in seen]

    steps = joined(on_ranks(len(lengths), read))
    assert all(0 < len(step) <= batch_size for step in steps)
    assert sorted(itertools.chain(*steps)) == [sample["x"].item() for sample in itertools.chain(*samples)]


@pytest.mark.filterwarnings("ignore::shardwise.ShardwiseWarning")
def test_own_datasets_never_make_a_batch_of_nothing_but_skipped_samples():
    shares = on_ranks(
        2, lambda comm: lists(batches(Flawed(4, {1, 2 + comm.rank}), 2, comm, sharded=True, on_error="skip"))
    )
    assert shares == [[[0], [3]], [[0], [2]]]


def test_own_streams_resume_in_mid_epoch_only_on_the_same_world():
    def begin(comm):
        next(iter(source := batches(range(9), 6, comm, sharded=True)))
        return saved(source)

    state = on_ranks(2, begin)[0]
    errors = errors_on(3, lambda comm: batches(range(9), 6, comm, sharded=True).load_state_dict(state))
    assert all("world_size=2, and now world_size=3" in error for error in errors)
    assert "Use 2 or more" in errors_on(2, lambda comm: batches(range(9), 1, comm, sharded=True))[0]


def test_a_sharded_loader_keeps_its_batches_and_is_told_the_epoch():
    def read(comm):
        loader = DataLoader(range(10), 2, sampler=DistributedSampler(range(10), 2, comm.rank))
        source = batches(loader, 4, comm, sharded=True)
        epochs = [lists(source), lists(source)]
        assert (len(source), epochs[1]) == (3, lists(loader))
        assert epochs[0] != epochs[1]

    on_ranks(2, read)


def train_on_own_streams(comm):
    torch.manual_seed(0)
    rows = torch.randn(2, 10, 3)
    own = [rows[0, :6], rows[1]]
    model, plain = torch.nn.Linear(3, 1), torch.nn.Linear(3, 1)
    plain.load_state_dict(model.state_dict())

    def loss_fn(model, batch):
        return model(batch).square().mean()

    with sw.distribute(model) as run:
        source = run.batches(Stream(own[comm.rank]), 4, sharded=True)
        for step, batch in zip(range(5), source, strict=True):
            whole = torch.cat([each[2 * step : 2 * step + 2] for each in own])
            torch.testing.assert_close(run.backward(loss_fn, batch), loss_fn(plain, whole))
        everything = torch.cat(own)
        torch.testing.assert_close(run.evaluate(loss_fn, source), loss_fn(plain, everything))
        torch.testing.assert_close(
            run.evaluate(loss_fn, run.batches(Stream(everything), 1)), loss_fn(plain, everything)
        )


@on(["shm"], [2])
def test_streams_of_3_and_5_batches_train_like_one_process(crew):
    crew.run(train_on_own_streams)


@pytest.fixture(scope="module")
def table():
    return pytest.importorskip("datasets").Dataset.from_dict({"x": list(range(40))})


def column(source):
    return [batch["x"].tolist() for batch in source]


def test_threads_that_read_one_cursor_are_told_to_build_a_stream_each():
    rows = iter(range(1000))
    for message in errors_on(2, lambda comm: list(batches(Stream(rows), 6, comm))):
        assert "build the stream on each" in message


def test_hugging_face_datasets(table):
    from datasets.distributed import split_dataset_by_node

    def read(comm):
        # A stream keeps its cursor in the object, so each thread needs its own.
        kinds = (table, table.with_format("torch"), table.to_iterable_dataset(4))
        return [column(batches(dataset.take(40), 6, comm)) for dataset in kinds]

    for shares in zip(*on_ranks(2, read), strict=True):
        assert joined(shares) == lists(batches(range(40), 6))
    with pytest.raises(sw.UsageError, match="split_dataset_by_node"):
        batches(split_dataset_by_node(table.to_iterable_dataset(4), 0, 2), 6)
    assert "not the same" in errors_on(2, lambda comm: list(batches(table.shard(2, comm.rank), 6, comm)))[0]


@pytest.mark.parametrize("stop", [1, 3, 6])
@pytest.mark.parametrize("shuffles", [False, True])
def test_hugging_face_streams_resume_even_with_a_shuffle_buffer(table, recwarn, shuffles, stop):
    def start():
        stream = table.to_iterable_dataset(4)
        source = batches(stream.shuffle(seed=0, buffer_size=10) if shuffles else stream, 6)
        source.epoch = 1
        return source

    source, resumed = start(), start()
    column(itertools.islice(source, stop))
    resumed.load_state_dict(saved(source))
    assert [column(resumed), column(resumed)] == [column(source), column(source)]
    assert shuffles or not any("read again" in str(warning.message) for warning in recwarn)


def test_a_state_that_does_not_work_is_noticed():
    class Forgetful(Counter):
        def state_dict(self):
            return {"at": self.at and self.at + 1}

    next(iter(source := batches(Forgetful(6), 2)))
    resumed = batches(Forgetful(6), 2)
    resumed.load_state_dict(saved(source))
    with pytest.warns(sw.ShardwiseWarning, match="read again"):
        assert lists(resumed) == [[2, 3], [4, 5]]

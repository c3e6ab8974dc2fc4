"""`run.batches` gives every rank the batches that one process would get."""

import copy
import gc
import itertools
import json
import random
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import (
    DataLoader,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

import shardwise as sw
from shardwise._torch.tree import leaves_by_path
from shardwise.engine.batch_tensor import BatchTensor, shard_spec
from tests.crew import on
from tests.data.helpers import Stream, errors_on, lists, on_ranks

quiet = pytest.mark.filterwarnings("ignore:This batch has no tensor")


def new_run(**options):
    return sw.distribute(nn.Linear(2, 1), **options)


def values(batch):
    def value(leaf):
        if isinstance(leaf, torch.Tensor):
            return leaf.dtype, (leaf.to_dense() if leaf.is_sparse else leaf).tolist()
        return leaf

    return {path: value(leaf) for path, leaf in leaves_by_path(batch, "").items()}


class Recorded:
    def __init__(self, make, size=7):
        self.make, self.size, self.reads = make, size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.append(index)
        return self.make(index)


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)


def sequence(index):
    return torch.arange(index % 4 + 4.0) + index


def graphs(samples):
    sizes = torch.tensor([len(each) for each in samples])
    return Box(nodes=torch.cat(samples), owner=torch.repeat_interleave(sizes), y=sizes)


COLLATED = {
    "names": (lambda i: {"x": torch.full((2,), i), "name": f"n{i}", "pair": (i, "a")}, None),
    "transposed strings": (lambda i: (i, [f"a{i}", f"b{i}"]), None),
    "padded": (sequence, lambda samples: pad_sequence(samples, batch_first=True)),
    "time first": (sequence, pad_sequence),
    "graphs": (sequence, graphs),
    "packed": (sequence, lambda samples: (pack_sequence(samples, enforce_sorted=False), len(samples))),
    "sparse": (sequence, lambda samples: pad_sequence(samples).to_sparse()),
    "one row": (sequence, lambda samples: torch.cat(samples)[None]),
    "list": (sequence, list),
    "unsendable": (lambda i: Box(x=sequence(i)), lambda samples: pad_sequence([each.x for each in samples])),
}


@quiet
@pytest.mark.parametrize("kind", COLLATED)
def test_a_batch_is_what_the_collate_fn_gives_for_all_the_samples(kind):
    make, collate = COLLATED[kind]
    expected = list(map(values, DataLoader(Recorded(make), 5, collate_fn=collate)))

    def read(comm):
        with new_run() as run:
            source = run.batches(dataset := Recorded(make), 5, collate_fn=collate)
            assert list(map(values, source)) == expected
            dataset.reads.clear()
            assert list(map(values, source.whole_epoch())) == expected
            assert (
                list(map(values, run.batches(Stream(map(make, range(7))), 5, collate_fn=collate))) == expected
            )
            source = run.batches(DataLoader(other := Recorded(make), 5, collate_fn=collate))
            assert list(map(values, source)) == expected
            if kind == "list":  # A second read of one sample has shown that the dataset does not keep it.
                assert other.reads.count(other.reads[0]) == 2
                other.reads = list(dict.fromkeys(other.reads))
            return dataset.reads, other.reads

    for reads in zip(*on_ranks(3, read), strict=True):
        if kind not in ("unsendable", "transposed strings"):
            assert reads == ([0, 1, 5], [2, 3, 6], [4])


@pytest.mark.parametrize(("kind", "dims"), [("time first", [1]), ("graphs", [0, 0, 0]), ("padded", [0])])
def test_the_samples_or_else_the_long_dimension_is_split(kind, dims):
    def read(comm):
        with new_run() as run:
            batch = next(iter(run.batches(Recorded(sequence), 3, collate_fn=COLLATED[kind][1])))
            return [shard_spec(each).dim for each in leaves_by_path(batch, "").values()]

    assert on_ranks(2, read) == [dims] * 2


def pooled(model, batch):
    scores = model(batch.nodes[:, None].expand(-1, 2))[:, 0]
    return F.mse_loss(scores.new_zeros(len(batch.y)).index_add(0, batch.owner, scores), batch.y.float())


def by_step(model, ids):
    return model(torch.stack([ids, ids.cumsum(0)], -1))[-1].square().mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "loss_fn", "ranks", "micro_batches"),
    [("graphs", pooled, 3, 1), ("time first", by_step, 3, 1), ("time first", by_step, 1, 2)],
)
def test_batches_that_are_not_rows_train_like_one_process(kind, loss_fn, ranks, micro_batches):
    model, collate = nn.Linear(2, 1), COLLATED[kind][1]

    def train(comm):
        own, plain = copy.deepcopy(model), copy.deepcopy(model)
        loader = DataLoader(Recorded(sequence), 5, collate_fn=collate)
        with sw.distribute(own, strategy="ddp", micro_batches=micro_batches) as run:
            for batch, whole in zip(run.batches(loader), loader, strict=True):
                (loss := loss_fn(plain, whole)).backward()
                torch.testing.assert_close(run.backward(loss_fn, batch), loss)
                torch.testing.assert_close(own.weight.grad, plain.weight.grad)
                assert not any(
                    isinstance(x, BatchTensor) for x in leaves_by_path(run.local(batch), "").values()
                )

    on_ranks(ranks, train)


def test_a_collate_fn_draws_the_same_on_any_number_of_ranks():
    def mixup(samples):
        x, weight = torch.tensor(samples), torch.rand(()) * random.random() * np.random.rand()
        return weight * x + (1 - weight) * x[torch.randperm(len(x))]

    def read(comm):
        with new_run() as run:
            return lists(run.batches(range(9), 4, shuffle=True, collate_fn=mixup))

    assert on_ranks(3, read) == on_ranks(1, read) * 3


@pytest.mark.parametrize("kind", ["names", "padded", "graphs"])
def test_sharded_data_that_runs_out_at_different_steps(kind):
    make, collate = COLLATED[kind]
    own = [[], [0, 1, 2], [3, 4, 5, 6, 7]]
    steps = [[0, 1, 3, 4], [2, 5, 6], [7]]
    expected = [values((collate or default_collate)(list(map(make, step)))) for step in steps]

    def read(comm):
        with new_run() as run:
            source = run.batches(list(map(make, own[comm.rank])), 6, collate_fn=collate, sharded=True)
            assert list(map(values, source.whole_epoch())) == list(map(values, source)) == expected

    on_ranks(3, read)


def test_agreeing_on_the_generators_leaves_each_rank_its_own_data():
    def read(comm):
        torch.manual_seed(comm.rank)
        with new_run() as run:
            before = torch.get_rng_state()
            run.evaluate(lambda model, x: model(x).mean(), run.batches(torch.ones(4, 2), 2))
            assert torch.equal(torch.get_rng_state(), before)
            loader = DataLoader(range(10**4), 4, sampler=RandomSampler(range(10**4), True, 8))
            source = run.batches(loader, sharded=True)
            steps = [(batch.tolist(), torch.rand(()).item()) for _ in range(2) for batch in source]
            assert len({index for batch, _ in steps for index in batch}) == 32
            return steps

    first, second = on_ranks(2, read)
    assert first == second


def test_rows_that_cannot_be_joined_name_the_remedies():
    for error in errors_on(2, lambda comm: new_run().join(torch.ones(1, 2 + comm.rank))):
        assert "run.batches" in error
        assert "batch='local'" in error


@pytest.mark.parametrize("ranks", [1, 2])
def test_batches_with_no_rows_are_passed_over(ranks):
    def evaluate(comm):
        with new_run() as run:
            own = [torch.ones(0, 2), torch.ones(1, 2)] + [torch.ones(1, 2)] * comm.rank
            return run.evaluate(lambda model, x: x.mean() + 0 * model(x).mean(), own).item()

    assert on_ranks(ranks, evaluate) == [1.0] * ranks


@pytest.mark.parametrize("has_labels", [False, True])
def test_tensors_made_from_strings_count_once(has_labels):
    texts, model = ["a", "bb", "cccc", "ddd", "e"], nn.Linear(2, 1)

    def tokenize(batch):
        return torch.tensor([[len(text), ord(text[0]) / 99] for text in (batch[0] if has_labels else batch)])

    def loss_fn(model, x):
        return model(x).square().sum()

    def train(comm):
        own, plain = copy.deepcopy(model), copy.deepcopy(model)
        dataset = [(text, 0) for text in texts] if has_labels else texts
        with sw.distribute(own, strategy="ddp") as run:
            for batch, whole in zip(run.batches(dataset, 3), DataLoader(dataset, 3), strict=True):
                (loss := loss_fn(plain, tokenize(whole))).backward()
                torch.testing.assert_close(run.backward(loss_fn, tokenize(batch)), loss)
                torch.testing.assert_close(own.weight.grad, plain.weight.grad)
            rows = torch.arange(4.0).view(2, 2)  # A rank's own rows are still joined.
            torch.testing.assert_close(run.backward(loss_fn, rows[comm.rank, None]), loss_fn(plain, rows))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        on_ranks(2, train)
    messages = [str(each.message) for each in caught]
    assert sum("run.split" in each and "batch='local'" in each for each in messages) == 2 * (not has_labels)


@pytest.mark.parametrize(("ranks", "options"), [(1, {}), (1, {"micro_batches": 2}), (2, {})])
def test_evaluate_weights_batches_by_their_samples(ranks, options):
    def evaluate(comm):
        with new_run(**options) as run:
            source = list(run.batches(torch.arange(5.0)[:, None].expand(5, 7), 4, collate_fn=pad_sequence))
            assert isinstance(source[0], BatchTensor) == (ranks > 1 or bool(options))
            loss = run.evaluate(lambda model, x: model(x[:2].T).mean() * 0 + x.mean(), source)
            alive = weakref.ref(source[0])
            del source
            gc.collect(0)
            assert alive() is None
            return loss.item()

    assert on_ranks(ranks, evaluate) == pytest.approx([2.0] * ranks)


def test_local_batches_are_weighted_by_their_samples():
    def evaluate(comm):
        with new_run(batch="local") as run:
            source = list(run.batches(torch.arange(5.0)[:, None].expand(5, 7), 5, collate_fn=pad_sequence))
            return run.evaluate(lambda model, x: x.mean(), source).item()

    assert on_ranks(2, evaluate) == pytest.approx([2.0] * 2)


# --- DataLoaders ---


def noisy(index):
    return index + torch.rand(())


def shuffle_rows(samples):
    return torch.tensor(samples)[torch.randperm(len(samples))]


LOADERS = {
    "shuffled": lambda: DataLoader(range(11), 4, shuffle=True),
    "generator": lambda: DataLoader(range(12), 4, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "weighted": lambda: DataLoader(range(5), 3, sampler=WeightedRandomSampler([1] * 5, 11), drop_last=True),
    "batch sampler": lambda: DataLoader(range(9), batch_sampler=[[8], [1, 2, 3, 4], [0, 5]]),
    "augmented": lambda: DataLoader(Recorded(noisy, 10), 4, shuffle=True),
    "random collate": lambda: DataLoader(range(11), 4, shuffle=True, collate_fn=shuffle_rows),
    "stream": lambda: DataLoader(Stream(range(10)), 4),
    "unbatched": lambda: DataLoader(torch.arange(12).view(3, 4), None, shuffle=True),
}


def steps_of(source, epochs):
    """Each batch, with what the script then draws."""
    return ((batch.tolist(), torch.rand(()).item()) for _ in range(epochs) for batch in source)


def check_loader(comm, make, stop):
    torch.manual_seed(0)
    expected = list(steps_of(make(), 3))
    with new_run() as run:
        torch.manual_seed(comm.rank)
        source = run.batches(make())
        seen = list(itertools.islice(steps_of(source, 3), stop))
        state, generator = json.loads(json.dumps(source.state_dict())), torch.get_rng_state()
        resumed = run.batches(make())
        resumed.load_state_dict(state)
        torch.set_rng_state(generator)
        assert seen + list(steps_of(resumed, 3 - resumed.epoch)) == expected
        assert resumed.epoch == 3
    return state


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize(("ranks", "stop"), [(1, 3), (3, 5)])
def test_a_loader_gives_one_process_batches_and_resumes(kind, ranks, stop):
    on_ranks(ranks, lambda comm: check_loader(comm, LOADERS[kind], stop))


@pytest.mark.parametrize("kind", ["shuffled", "generator", "weighted", "batch sampler", "stream"])
@pytest.mark.parametrize("options", [{"batch": "local"}, {"sync": sw.sync.LocalSGD(2)}], ids=["local", "SGD"])
def test_local_batches_are_each_rank_s_rows_of_a_loader_s(kind, options):
    def read(comm):
        with new_run(**options) as run:
            torch.manual_seed(comm.rank)
            source = run.batches(LOADERS[kind]())
            seen = list(itertools.islice(steps_of(source, 2), 4))
            resumed = run.batches(LOADERS[kind]())
            resumed.load_state_dict(json.loads(json.dumps(source.state_dict())))
            return seen + list(steps_of(resumed, 2 - resumed.epoch))

    torch.manual_seed(0)
    expected, steps = list(steps_of(LOADERS[kind](), 2)), list(zip(*on_ranks(3, read), strict=True))
    assert [[row for rows, _ in step for row in rows] for step in steps] == [rows for rows, _ in expected]
    assert all(len({draw for _, draw in step}) == 3 for step in steps)


class Synthetic:
    def __init__(self, seed=0):
        self.generator = np.random.default_rng(seed)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.generator.random()


def test_a_dataset_s_own_generator_does_not_give_every_rank_the_same_samples():
    def read(_):
        with new_run() as run:
            sources = [run.batches(Synthetic(seed), 4) for seed in range(2)]
            return lists(run.batches(DataLoader(Synthetic(), 4))), [lists(each) for each in sources * 2]

    (alone,), (first, second) = on_ranks(1, read), on_ranks(2, read)
    assert first == second == alone
    assert first[0] == lists(DataLoader(Synthetic(), 4))
    assert len(set(np.ravel(first[1]))) == 32


class Stateful:
    def __init__(self, read):
        self.read, self.place, self.table = read, 0, {}

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.place += 1
        return self.read(self, index)


def with_a_list(read):
    dataset = Stateful(read)
    dataset.entries = []
    return dataset


def by_its_place_in_a_list(self, index):
    if (name := f"class {index % 3}") not in self.entries:
        self.entries.append(name)
    return self.entries.index(name)


def with_an_iterator():
    dataset = Stateful(lambda self, _: next(self.stream))
    dataset.stream = itertools.count()
    return dataset


@pytest.mark.parametrize(
    "wrap", [lambda rows: DataLoader(rows, 4), lambda rows: rows], ids=["loader", "dataset"]
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: Stateful(lambda self, _: self.place),
        lambda: Stateful(lambda self, index: self.table.setdefault(f"class {index % 3}", len(self.table))),
        lambda: with_a_list(by_its_place_in_a_list),
        with_an_iterator,
    ],
    ids=["cursor", "vocabulary", "list", "iterator"],
)
def test_a_dataset_whose_samples_depend_on_earlier_reads_is_refused(make, wrap):
    errors = errors_on(2, lambda _: list(new_run().batches(wrap(make()), 4)))
    assert all("depends on which were read before it" in error for error in errors)


def test_a_dataset_may_cache_its_samples_and_count_its_reads():
    def read(_):
        dataset = Stateful(lambda self, index: self.table.setdefault(index, index))
        return lists(new_run().batches(DataLoader(dataset, 4))), len(dataset.table)

    assert on_ranks(2, read) == [([[0, 1, 2, 3], [4, 5, 6, 7]], 4)] * 2


def by_lines_read_so_far(self, index):
    self.entries += map(str, range(len(self.entries), index + 1))
    return int(self.entries[index])


@pytest.mark.parametrize(
    "read", [by_lines_read_so_far, lambda self, at: at + 0 * by_its_place_in_a_list(self, at)]
)
def test_a_dataset_may_fill_a_list_that_does_not_number_its_samples(read):
    def load(_):
        batches = lists(new_run().batches(DataLoader(dataset := with_a_list(read), 4)))
        return batches, set(map(type, dataset.entries))

    assert on_ranks(2, load) == [([[0, 1, 2, 3], [4, 5, 6, 7]], {str})] * 2


def doubling(samples):
    return torch.stack([each["x"].mul_(2) + torch.rand(()) for each in samples])


def doubling_later(samples):
    return doubling(samples) if torch.rand(()) < 0.3 else torch.stack([each["x"] for each in samples])


def padding(samples):
    longest = max(len(each["ids"]) for each in samples)
    for each in samples:
        each["ids"] += [0] * (longest - len(each["ids"]))
    return torch.tensor([each["ids"] for each in samples])


@quiet
@pytest.mark.parametrize("collate", [doubling, padding, lambda samples: samples[-1]["x"], doubling_later])
def test_a_write_reaches_the_samples_that_a_dataset_keeps(collate):
    def epochs(wrap):
        torch.manual_seed(0)
        samples = [{"x": torch.full((4,), float(at)), "ids": [1] * (at + 1)} for at in range(8)]
        loader = wrap(DataLoader(samples, 4, shuffle=True, collate_fn=collate))
        return [batch.add_(1).tolist() for _ in range(3) for batch in loader]

    assert on_ranks(2, lambda _: epochs(new_run().batches)) == [epochs(lambda loader: loader)] * 2


class Noise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, _):
        return torch.rand((), generator=self.generator)


@pytest.mark.parametrize(
    "make", [lambda: Recorded(Noise(), 8), lambda: Recorded(Subset(Synthetic(), range(8)).__getitem__, 8)]
)
def test_a_generator_is_found_in_a_transform_or_an_inner_dataset(make):
    for batches in on_ranks(2, lambda _: lists(new_run().batches(DataLoader(make(), 4)))):
        assert batches == lists(DataLoader(make(), 4))


@pytest.mark.parametrize("wrap", [lambda rows: DataLoader(rows, 4), lambda rows: rows])
def test_a_dataset_of_global_tensors_is_refused(wrap):
    def read(_):
        with new_run() as run:
            list(run.batches(wrap(Recorded(run.split(torch.ones(7, 2)).__getitem__)), 4))

    assert all("run.gather" in error for error in errors_on(2, read))


def test_a_loader_begins_again_after_a_break_and_resumes_on_other_ranks():
    def begin(comm):
        source = new_run().batches(LOADERS["shuffled"]())
        torch.manual_seed(0)
        return [next(iter(source)).tolist() for _ in range(2)], source.state_dict(), len(source)

    def resume(comm):
        source = new_run().batches(DataLoader(dataset := Recorded(int, 11), 4, shuffle=True))
        source.load_state_dict(state)
        return lists(source), len(dataset.reads)

    torch.manual_seed(0)
    first, second = next(iter(loader := LOADERS["shuffled"]())).tolist(), lists(loader)
    seen, state, length = on_ranks(2, begin)[1]
    assert (seen, length) == ([first, second[0]], 3)
    assert on_ranks(3, resume) == [(second[1:], 3), (second[1:], 2), (second[1:], 2)]


def give_offset(worker):
    get_worker_info().dataset.make = abs


def load_in_workers(comm):
    for options in ({}, {"persistent_workers": True, "collate_fn": torch.tensor}):

        def make(options=options):
            return DataLoader(
                Recorded(None, 11), 4, True, num_workers=1, worker_init_fn=give_offset, **options
            )

        check_loader(comm, make, 5)
    with new_run() as run:
        noise = torch.tensor(lists(run.batches(DataLoader(Recorded(noisy, 8), 4, num_workers=1)))).frac()
        assert len(noise.unique()) == 8
        assert len(np.unique(lists(run.batches(DataLoader(Synthetic(), 4, num_workers=1))))) == 8


@pytest.mark.slow
@on(["shm"], [2])
def test_a_loaders_worker_processes(crew):
    crew.run(load_in_workers)


def train_from_a_loader(comm):
    def train(model, source):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in source(model, optimizer):
            weight = np.random.rand() * random.random()
            F.mse_loss(model(x + weight * x.flip(0) + torch.randn_like(x)), y, reduction="sum").backward()
            optimizer.step()
            optimizer.zero_grad()

    def seed(value):
        for function in (torch.manual_seed, np.random.seed, random.seed):
            function(value)

    seed(0)
    loader = DataLoader(list(zip(torch.randn(9, 2), torch.randn(9, 1), strict=True)), 4, shuffle=True)
    plain, runs = copy.deepcopy(model := nn.Linear(2, 1)), []

    def distributed(model, optimizer):
        runs.append(sw.distribute(model, optimizer))
        seed(1 + comm.rank)
        return runs[0].batches(loader)

    seed(1)
    train(plain, lambda *_: loader)
    train(model, distributed)
    with runs[0] as run:
        torch.testing.assert_close(run.full_state_dict(), plain.state_dict())


@pytest.mark.slow
@on(["shm"], [2])
def test_a_plain_loop_over_a_loader_trains_like_one_process(crew):
    crew.run(train_from_a_loader)


@pytest.mark.parametrize(
    ("make", "what"),
    [
        (lambda rank: DataLoader(range(4 + 2 * rank), 2), "length"),
        (lambda rank: DataLoader(range(9), 2, sampler=[0, 1, 2, 3 + rank]), "batch 1"),
        (lambda rank: DataLoader(Stream(range(4 + 2 * rank)), 2), "batch 2"),
    ],
)
def test_loaders_that_differ_are_an_error_on_all_ranks(make, what):
    for error in errors_on(2, lambda comm: list(new_run().batches(make(comm.rank)))):
        assert f"{what} is not the same on rank 1" in error


class Listed(torch.utils.data.Dataset):
    def __init__(self, entries, scratch=""):
        self.entries, self.scratch = entries, scratch

    def __len__(self):
        return len(self.entries)

    def __getitem__(self, index):
        return int(self.entries[index])


def table_of_datasets(order):
    import datasets

    return datasets.Dataset.from_dict({"x": range(40)}).select(order)


@pytest.mark.parametrize(
    "make",
    [
        lambda order: Subset(range(40), order),
        lambda order: Listed([str(each) for each in order]),
        lambda order: Listed(np.array(order)),
        lambda order: torch.utils.data.TensorDataset(torch.tensor(order).float()),
        pytest.param(table_of_datasets, marks=pytest.mark.slow),
    ],
    ids=["subset", "list", "array", "tensors", "datasets"],
)
def test_a_loader_s_dataset_that_each_rank_has_split_at_random_is_refused(make):
    loaders = [DataLoader(make(random.Random(rank).sample(range(40), 30)), 4) for rank in range(2)]
    for error in errors_on(2, lambda comm: next(iter(new_run().batches(loaders[comm.rank])))):
        assert "is not the same on rank 1" in error
        assert "needs a seed" in error


def test_a_loader_s_dataset_may_hold_what_differs_by_rank():
    def script(comm):
        with new_run() as run:
            return [each.tolist() for each in run.batches(DataLoader(Listed(range(4), f"/{comm.rank}"), 2))]

    assert on_ranks(2, script) == [[[0, 1], [2, 3]]] * 2


@pytest.mark.parametrize(
    "option",
    [{"batch_size": 3}, {"shuffle": True}, {"drop_last": True}, {"collate_fn": list}, {"workers": 2}],
)
def test_options_that_contradict_the_loader_are_refused(option):
    with new_run() as run:
        assert len(run.batches(DataLoader(range(4), 2), 2)) == 2
        with pytest.raises(sw.UsageError, match=f"{next(iter(option))}=.* contradicts"):
            run.batches(DataLoader(range(4), 2), **option)
        with pytest.raises(sw.UsageError, match="needs a batch_size"):
            run.batches(range(4))


def zipped(wrap):
    torch.manual_seed(0)
    first, second = (wrap(DataLoader(torch.arange(8), 4, shuffle=True)) for _ in range(2))
    return [(a.tolist(), b.tolist()) for a, b in zip(first, second, strict=True)], len(first.dataset)


def test_two_loaders_side_by_side_shuffle_as_in_one_process_and_keep_their_attributes():
    def script(_):
        with sw.distribute(nn.Linear(1, 1)) as run:
            return zipped(run.batches)

    assert sw.spawn(script, 2, "threads", timeout=60) == [zipped(lambda loader: loader)] * 2


@pytest.mark.parametrize("collate_fn", [None, torch.stack])
@pytest.mark.parametrize("as_loader", [False, True])
def test_under_a_graph_strategy_each_rank_reads_only_its_own_samples(collate_fn, as_loader):
    class Counted(torch.utils.data.Dataset):
        def __init__(self):
            self.read = []

        def __len__(self):
            return 64

        def __getitem__(self, index):
            self.read.append(index)
            return torch.full((4,), float(index))

    def script(comm):
        dataset, model = Counted(), torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 4))
        with sw.distribute(model, strategy="tp=2") as run:
            options = {"batch_size": 8, "collate_fn": collate_fn}
            batches = (
                run.batches(DataLoader(dataset, **options)) if as_loader else run.batches(dataset, **options)
            )
            for _ in range(2):  # The first epoch also compares a few samples.
                dataset.read.clear()
                for batch in batches:
                    run.backward(lambda model, x: model(x).mean(), batch)
        return sorted(dataset.read)

    for rank, read in enumerate(on_ranks(2, script)):
        assert read == [index for index in range(64) if index % 8 // 4 == rank]

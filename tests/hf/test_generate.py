"""`run.generate`, against the model's own `generate` in one process."""

import logging

import pytest
import torch

import shardwise as sw
from tests.crew import on
from tests.hf import scripts

WAYS = {
    "greedy": {"do_sample": False},
    "sampling": {"do_sample": True, "top_k": 8, "repetition_penalty": 1.2, "num_return_sequences": 2},
    "beams": {"num_beams": 2, "return_dict_in_generate": True, "output_scores": True},
}
ENDINGS = {"max_new_tokens": 12, "eos_token_id": [1, 4, 5, 6, 7, 8]}


def prompts(count=5):
    return dict(
        scripts.tokenizer()(
            scripts.sentences(count, 0), padding=True, padding_side="left", return_tensors="pt"
        )
    )


def generated(generate, inputs, way):
    torch.manual_seed(1)
    output = generate(**inputs, **WAYS[way], **ENDINGS)
    output = (output.sequences, output.sequences_scores) if way == "beams" else (output, torch.zeros(()))
    return *output, torch.rand(2)


def on_ranks(comm, strategy, way, count):
    with sw.distribute(scripts.llama().eval(), None, strategy, backend=comm.backend) as run:
        return generated(run.generate, run.split(prompts(count)), way)


@on(["shm"], [2])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("strategy", "count"), [("zero3", 5), ("zero2", 1), ("ddp", 4)])
def test_it_is_one_devices(crew, strategy, count, way):
    expected = generated(scripts.llama().eval().generate, prompts(count), way)
    if (count, way) == (5, "greedy"):
        assert len(set((expected[0] == 0)[:, -8:].sum(1).tolist())) > 1, "The rows end at different lengths."
    for found in crew.run(on_ranks, strategy, way, count):
        torch.testing.assert_close(found, expected)


@pytest.mark.slow
@on(["shm"], [2])
def test_under_a_graph_strategy(crew):
    expected = generated(scripts.llama().eval().generate, prompts(), "greedy")
    for found in crew.run(on_ranks, "tp=2", "greedy", 5):
        torch.testing.assert_close(found, expected)


def with_plain_tensors(comm, batch):
    inputs = prompts(4)
    own = {name: each.chunk(2)[comm.rank] for name, each in inputs.items()}
    with sw.distribute(scripts.llama().eval(), batch=batch, backend=comm.backend) as run:
        return [generated(run.generate, each, "greedy")[0] for each in (inputs, own)]


@on(["shm"], [2])
def test_plain_tensors_are_the_whole_batch_if_all_ranks_have_them_and_else_are_joined(crew):
    expected = generated(scripts.llama().eval().generate, prompts(4), "greedy")[0]
    for found in crew.run(with_plain_tensors, "global"):
        torch.testing.assert_close(found, [expected, expected])


@on(["shm"], [2])
def test_with_local_batches_each_rank_generates_for_its_own_rows(crew):
    for rank, (_, found) in enumerate(crew.run(with_plain_tensors, "local")):
        own = {name: each.chunk(2)[rank] for name, each in prompts(4).items()}
        torch.testing.assert_close(found, generated(scripts.llama().eval().generate, own, "greedy")[0])


def test_the_decoder_runs_on_local_rows(caplog):
    models, inputs = [scripts.llama().eval() for _ in range(2)], prompts(4)

    def generate(comm):
        with sw.distribute(models[comm.rank]) as run:
            run.generate(**inputs, do_sample=False, max_new_tokens=4)

    with caplog.at_level(logging.DEBUG, "shardwise.eager.local_blocks"):
        sw.spawn(generate, 2, "threads", timeout=60)
    of_the_root = {each for each in caplog.messages if each.startswith("the model ")}
    assert of_the_root == {"the model runs on local rows"}


def test_a_model_without_generate_is_named():
    with (
        sw.distribute(torch.nn.Linear(1, 1)) as run,
        pytest.raises(sw.UsageError, match="Linear has no generate"),
    ):
        run.generate(input_ids=torch.ones(1, 1))

"""Scripts for one device. Each takes a `Job`, which makes its trainer stock or distributed."""

import dataclasses
import logging
import logging.handlers
import random
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.nn import functional

import shardwise as sw
from shardwise.state.sharding import start_torch_distributed

WORDS = ["<pad>", "<eos>", "<unk>", *(f"w{number}" for number in range(21))]
TIMES = ("runtime", "per_second", "preparation_time", "step_time")


@dataclasses.dataclass
class Job:
    folder: Path
    options: dict | None = None
    """For `sw.hf.distributed`, or None for the stock class."""
    per_device: int = 4
    arguments: dict = dataclasses.field(default_factory=dict)
    resume: str | bool | None = None
    trainer: transformers.Trainer | None = None

    def build(self, trainer_class, config_class, arguments, **keywords):
        common = {
            "output_dir": str(self.folder / "output"),
            "per_device_train_batch_size": self.per_device,
            "per_device_eval_batch_size": self.per_device,
            "optim": "sgd",
            "optim_args": "momentum=0.9",
            "learning_rate": 0.1,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
            "use_cpu": True,
            "bf16": False,
        }
        args = config_class(**common | arguments | self.arguments)
        if self.options is not None:
            trainer_class = sw.hf.distributed(trainer_class, **self.options)
        trainer = self.trainer = trainer_class(args=args, **keywords)
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def train(self, trainer, **extras):
        is_named = isinstance(self.resume, str)
        trainer.train(
            resume_from_checkpoint=str(self.folder / "output" / self.resume) if is_named else self.resume
        )
        return self.outcome(trainer, **{name: make() for name, make in extras.items()})

    def outcome(self, trainer, **extras):
        weights = trainer.model.state_dict() if self.options is None else trainer.run.full_state_dict()
        logs = [
            {name: value for name, value in entry.items() if not name.endswith(TIMES)}
            for entry in trainer.state.log_history
        ]
        return {"weights": weights, "logs": logs, **extras}


def on_ranks(comm, script, job):
    """Also gives the bytes of the largest tensor whose rows were gathered."""
    start_torch_distributed(comm, comm.device, 60)  # A launcher's job would have Accelerate start one.
    gathers, log = (
        logging.handlers.BufferingHandler(1 << 20),
        logging.getLogger("shardwise.engine.batch_group"),
    )
    log.addHandler(gathers), log.setLevel(logging.DEBUG)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", sw.ShardwiseWarning)
            return script(job), max((each.args[1] for each in gathers.buffer), default=0)
    finally:
        log.removeHandler(gathers), log.setLevel(logging.NOTSET)


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: at for at, w in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def llama(kind=transformers.LlamaForCausalLM, seed=0, **more):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return kind(transformers.LlamaConfig(**sizes | tokens | more, initializer_range=0.2))


def sentences(count, seed, longest=9):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS[3:], k=draw.randint(2, longest))) for _ in range(count)]


def table(**columns):
    import datasets

    datasets.disable_progress_bars()
    return datasets.Dataset.from_dict(columns)


def token_rows(count, seed):
    return [{"input_ids": ids} for ids in tokenizer()(sentences(count, seed))["input_ids"]]


def lora():
    import peft

    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def pretrained(job, **more):
    """From a folder, which is where TRL gets its reference model."""
    return transformers.LlamaForCausalLM.from_pretrained(job.folder.parent / "base", **more)


def token_accuracy(prediction):
    guesses, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
    return {"rows": len(labels), "accuracy": float((guesses == labels)[labels != -100].mean())}


EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}


def causal(job, model=None, trainer_class=transformers.Trainer, **keywords):
    """25 rows, so that the last batch of each epoch has one."""
    trainer = job.build(
        trainer_class,
        transformers.TrainingArguments,
        EVALUATING | {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "max_grad_norm": 0.5},
        model=model or llama(),
        train_dataset=token_rows(25, 0),
        eval_dataset=token_rows(7, 1),
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
        compute_metrics=token_accuracy,
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        **keywords,
    )
    return job.train(trainer, predictions=lambda: trainer.predict(token_rows(5, 2)).predictions)


def causal_with_lora(job):
    import peft

    model = pretrained(job)
    torch.manual_seed(0)
    return causal(job, peft.get_peft_model(model, lora()))


class Contrastive(transformers.Trainer):
    """Its rows interact, and it draws."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, output_hidden_states=True)
        features = outputs.hidden_states[-1][:, 0]
        scores = features @ (features + 0.1 * torch.randn_like(features)).T
        loss = outputs.loss + functional.cross_entropy(scores / 16, torch.arange(len(scores)))
        return (loss, {"logits": outputs.logits}) if return_outputs else loss


def subclass(job):
    return causal(job, trainer_class=Contrastive)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def classifier_on_streams(job):
    def rows(count, seed):
        return Stream([row | {"label": row["input_ids"][0] % 2} for row in token_rows(count, seed)])

    trainer = job.build(
        transformers.Trainer,
        transformers.TrainingArguments,
        EVALUATING | {"max_steps": 5},
        model=llama(transformers.LlamaForSequenceClassification),
        processing_class=tokenizer(),
        train_dataset=rows(11, 0),
        eval_dataset=rows(7, 1),
        compute_metrics=lambda each: {"accuracy": (each.predictions.argmax(-1) == each.label_ids).mean()},
    )
    return job.train(trainer)


def seq2seq(job):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "dropout_rate": 0}
    config = transformers.T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)

    def pairs(count, seed):
        replies = token_rows(count, seed + 5)
        return [
            a | {"labels": [*b["input_ids"], 1]}
            for a, b in zip(token_rows(count, seed), replies, strict=True)
        ]

    trainer = job.build(
        transformers.Seq2SeqTrainer,
        transformers.Seq2SeqTrainingArguments,
        EVALUATING | {"max_steps": 4, "predict_with_generate": True, "generation_max_length": 6},
        model=model,
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer(), model),
        train_dataset=pairs(11, 0),
        eval_dataset=pairs(7, 1),
        compute_metrics=lambda each: {"rows": len(each.predictions), "sum": np.sum(each.predictions)},
    )
    return job.train(trainer, beams=lambda: trainer.predict(pairs(5, 2), num_beams=2).predictions)


TRL = EVALUATING | {"gradient_accumulation_steps": 2, "pad_to_multiple_of": None}


def sft(job, **keywords):
    import trl

    def rows(count, seed):
        return table(prompt=sentences(count, seed), completion=[f" {s}" for s in sentences(count, seed + 5)])

    trainer = job.build(
        trl.SFTTrainer,
        trl.SFTConfig,
        TRL | {"num_train_epochs": 2},
        model=pretrained(job),
        processing_class=tokenizer(),
        train_dataset=rows(25, 0),
        eval_dataset=rows(7, 1),
        **keywords,
    )
    return job.train(trainer)


def sft_with_lora(job):
    return sft(job, peft_config=lora())


def dpo(job, **keywords):
    import trl

    def rows(count, seed):
        replies = {
            name: [f" {s}" for s in sentences(count, seed + at)]
            for at, name in [(5, "chosen"), (9, "rejected")]
        }
        return table(prompt=sentences(count, seed), **replies)

    trainer = job.build(
        trl.DPOTrainer,
        trl.DPOConfig,
        TRL | {"max_steps": 4, "loss_type": ["sigmoid", "aot"]},  # That one sorts the batch's rows.
        model=pretrained(job),
        processing_class=tokenizer(),
        train_dataset=rows(13, 0),
        eval_dataset=rows(5, 1),
        **keywords,
    )
    return job.train(trainer)


def dpo_precomputed(job):
    """With the model as its own reference, rounding would decide which reply wins at first."""
    job = dataclasses.replace(job, arguments={"precompute_ref_log_probs": True})
    return dpo(job, ref_model=llama(seed=1))


def dpo_with_lora(job):
    return dpo(job, peft_config=lora())


def kto(job):
    import trl

    replies, labels = [f" {s}" for s in sentences(16, 5)], [at % 3 == 0 for at in range(16)]
    trainer = job.build(
        trl.KTOTrainer,
        trl.KTOConfig,
        {"max_steps": 3},
        model=pretrained(job),
        ref_model=llama(seed=1),
        processing_class=tokenizer(),
        train_dataset=table(prompt=sentences(16, 0), completion=replies, label=labels),
    )
    return job.train(trainer)


def odd_tokens(completion_ids, **_):
    """It draws, on one rank alone."""
    assert not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    return [sum(each % 2 for each in ids) / len(ids) + torch.rand(()).item() / 10 for ids in completion_ids]


def grpo(job, **keywords):
    import trl

    trainer = job.build(
        trl.GRPOTrainer,
        trl.GRPOConfig,
        TRL | {"max_steps": 4, "num_generations": 2, "max_completion_length": 8, "beta": 0.1},
        model=pretrained(job),
        processing_class=tokenizer(),
        reward_funcs=[odd_tokens, llama(transformers.LlamaForSequenceClassification, 1, num_labels=1)],
        reward_processing_classes=[None, tokenizer()],
        train_dataset=table(prompt=sentences(16, 0)),
        eval_dataset=table(prompt=sentences(4, 1)),
        **keywords,
    )
    return job.train(trainer)


def grpo_with_lora(job):
    return grpo(job, peft_config=lora())

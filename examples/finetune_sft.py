"""Fine-tunes a language model with LoRA, through TRL's SFTTrainer. Needs: pip install trl peft

Each line of the file is one example, in any of TRL's formats:

    {"prompt": "Who are you?", "completion": " A parrot."}
    {"text": "Parrots are birds."}

It is TRL's own script for one device, but for the import of Shardwise and one line:

    python examples/finetune_sft.py examples.jsonl
    shardwise run -n 4 examples/finetune_sft.py examples.jsonl

The result loads with transformers.AutoModelForCausalLM.from_pretrained("adapter").
"""

import argparse
import json
import sys
from pathlib import Path

import torch

import shardwise as sw

try:
    import datasets
    import peft
    import trl
except ImportError:
    sys.exit("This example needs TRL and PEFT. Run: pip install trl peft")

SFTTrainer = sw.hf.distributed(trl.SFTTrainer)


def main():
    args = parse_arguments()
    config = trl.SFTConfig(
        output_dir=args.output,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.lr,
        logging_steps=args.report_every,
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = SFTTrainer(
        args.model,
        config,
        train_dataset=read_examples(args.file),
        peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_model()


def read_examples(path):
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8, as JSON Lines must be. Save it as UTF-8.")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    examples = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            examples.append(example := json.loads(line))
        except json.JSONDecodeError as error:
            sys.exit(f"{path}, line {number}, column {error.colno} is not JSON: {error.msg}. See --help.")
        if not isinstance(example, dict) or example.keys() != examples[0].keys():
            sys.exit(f"{path}, line {number} is not an object with the keys of the first. See --help.")
    if not examples:
        sys.exit(f"{path} is empty. See --help for the format.")
    return datasets.Dataset.from_list(examples)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path, help="examples, as JSON Lines")
    for flag, default, meaning in [
        ("--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "a name on the Hugging Face Hub, or a folder"),
        ("--output", "adapter", "the folder to save to"),
        ("--epochs", 3, "passes over the examples"),
        ("--batch-size", 4, "examples in a step, for each rank"),
        ("--lr", 3e-4, "the learning rate"),
        ("--report-every", 10, "steps between two lines of the log"),
    ]:
        parser.add_argument(flag, type=type(default), default=default, help=f"{meaning} (default: {default})")
    return parser.parse_args()


if __name__ == "__main__":
    main()

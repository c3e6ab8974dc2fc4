"""Teaches a chat model your conversations, with LoRA. Needs: pip install transformers peft

Each line of the file is one conversation, which ends with the reply to learn:

    {"messages": [{"role": "user", "content": "Who are you?"}, {"role": "assistant", "content": "A parrot."}]}

The same file runs on one device or on many:

    python examples/finetune_lora.py chats.jsonl
    shardwise run -n 4 examples/finetune_lora.py chats.jsonl

The result loads with transformers.AutoModelForCausalLM.from_pretrained("adapter").
"""

import argparse
import functools
import json
import sys
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

import shardwise as sw

try:
    import jinja2
    import peft
    import transformers
except ImportError:
    sys.exit("This example needs transformers and PEFT. Run: pip install transformers peft")

IGNORED = -100
ROLES = ("system", "user", "assistant", "tool")


def main():
    args = parse_arguments()
    torch.manual_seed(args.seed)
    tokenizer, base = load(args.model)
    training_set, validation_set = read_chats(args.file, tokenizer, args.max_length)
    config = peft.LoraConfig(
        r=args.lora_rank, lora_alpha=2 * args.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(base, config)
    adapter = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapter, lr=args.lr)

    run = sw.distribute(model, optimizer)  # The frozen base is sharded too, and gets no gradients.
    make_batches = functools.partial(run.batches, batch_size=args.batch_size, collate_fn=collate)
    batches, held_out = make_batches(training_set, shuffle=True, seed=args.seed), make_batches(validation_set)
    run.print(f"{len(training_set):,} conversations to train on; ranks: {run.world_size}")

    def report(step):
        run.print(f"step {step}: validation loss {run.evaluate(loss_fn, held_out):.4f}")
        model.eval()
        with run.gathered():  # Every rank enters. Inside, the model is whole and ordinary.
            if run.rank == 0:
                print(f"  reply: {reply(model, tokenizer, validation_set[0][0].to(run.device))!r}")
        model.train()

    report(step := 0)
    for _ in range(args.epochs):
        for batch in batches:
            loss_fn(model, batch).backward()
            run.clip_grad_norm(1.0)
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % args.report_every == 0 or step == args.epochs * len(batches):
                report(step)

    run.export(args.output)
    if run.rank == 0:
        tokenizer.save_pretrained(args.output)
        print(f"Saved to {args.output}.")
    run.close()


def loss_fn(model, batch):
    """The mean over the replies' tokens in the global batch."""
    return model(**batch, use_cache=False).loss


def collate(chats):
    """Pads on the right, where a causal model needs no mask. Only the replies count."""
    tokens = [torch.cat(chat) for chat in chats]
    labels = [torch.cat([torch.full_like(prompt, IGNORED), answer]) for prompt, answer in chats]
    return {
        "input_ids": pad_sequence(tokens, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
    }


def reply(model, tokenizer, prompt):
    tokens = model.generate(
        input_ids=prompt[None],
        attention_mask=torch.ones_like(prompt[None]),
        max_new_tokens=32,
        do_sample=False,
        pad_token_id=tokenizer.eos_token_id,
    )
    return tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)


def load(name):
    transformers.logging.disable_progress_bar()  # Each rank would draw its own.
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        sys.exit(f"Cannot load {name}: {reason}\nGive --model a chat model's name or folder.")
    if not tokenizer.chat_template:
        sys.exit(f"{name} has no chat template. Give --model a chat model, often named Instruct.")
    return tokenizer, model


def read_chats(path, tokenizer, max_length):
    """The tokens of each conversation's prompt and reply. Every tenth conversation is held out."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8, as JSON Lines must be. Save it as UTF-8.")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    chats = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            chats.append(chat := tokenize(json.loads(line)["messages"], tokenizer))
        except json.JSONDecodeError as error:
            sys.exit(f"{path}, line {number}, column {error.colno} is not JSON: {error.msg}. See --help.")
        except (ValueError, LookupError, TypeError, jinja2.TemplateError) as error:
            sys.exit(f"{path}, line {number} is not a conversation: {error!r}. See --help for the format.")
        if (length := sum(map(len, chat))) > max_length:
            sys.exit(f"{path}, line {number} has {length} tokens. Shorten it, or raise --max-length.")
    if len(chats) < 2:
        sys.exit(f"{path} needs at least two conversations, since one is held out.")
    return [chat for index, chat in enumerate(chats) if index % 10], chats[::10]


def tokenize(messages, tokenizer):
    for message in messages:  # A template would print another role as it stands, or drop the message.
        if message["role"] not in ROLES:
            raise ValueError(f"the role {message['role']!r} is none of {', '.join(ROLES)}")
        if not (isinstance(message.get("content"), str) or message.get("tool_calls")):
            raise ValueError(f"a message of the {message['role']} has no text as its content")
    if len(messages) < 2 or messages[-1]["role"] != "assistant":
        raise ValueError("it must end with the assistant's reply to something")
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, tokenize=False)
    whole = tokenizer.apply_chat_template(messages, tokenize=False)
    if not whole.startswith(prompt):
        raise ValueError("this model's chat template rewrites the prompt when a reply follows")
    texts = prompt, whole.removeprefix(prompt)
    return tuple(torch.tensor(tokenizer.encode(text, add_special_tokens=False)) for text in texts)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path, help="conversations, as JSON Lines")
    for flag, default, meaning in [
        ("--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "a name on the Hugging Face Hub, or a folder"),
        ("--output", Path("adapter"), "the folder to save to"),
        ("--epochs", 3, "passes over the conversations"),
        ("--batch-size", 8, "conversations in a step, over all ranks"),
        ("--max-length", 1024, "tokens in the longest conversation"),
        ("--lora-rank", 8, "of the adapter's matrices"),
        ("--lr", 3e-4, "the learning rate"),
        ("--report-every", 20, "steps between two validations and sample replies"),
        ("--seed", 0, "for the adapter's first values and shuffling"),
    ]:
        parser.add_argument(flag, type=type(default), default=default, help=f"{meaning} (default: {default})")
    args = parser.parse_args()
    if min(args.epochs, args.batch_size, args.lora_rank, args.lr, args.report_every) <= 0:
        parser.error("--epochs, --batch-size, --lora-rank, --lr and --report-every must be positive")
    try:
        args.output.mkdir(parents=True, exist_ok=True)  # To fail now, not after the training.
    except OSError as error:
        parser.error(f"cannot make the folder {args.output}: {error.strerror}. Choose another --output")
    return args


if __name__ == "__main__":
    main()

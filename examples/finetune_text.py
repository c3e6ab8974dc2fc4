"""Fine-tunes a Hugging Face language model on your own text files. Needs: pip install transformers

The same file runs on one device or on many:

    python examples/finetune_text.py notes/*.txt
    shardwise run -n 4 --strategy zero3 examples/finetune_text.py notes/*.txt
    torchrun --nproc-per-node 4 examples/finetune_text.py notes/*.txt
"""

import argparse
import sys
from pathlib import Path

import torch
from torch.utils.data import Subset

import shardwise as sw

try:
    import transformers
except ImportError:
    sys.exit("This example needs transformers. Run: pip install transformers")


def main():
    args = parse_arguments()
    torch.manual_seed(args.seed)
    tokenizer, model = load(args.model, args.block_size)
    training_set, validation_set = make_blocks(args.files, tokenizer, args.block_size, args.encoding)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    run = sw.distribute(model, optimizer)
    batches = run.batches(training_set, args.batch_size, shuffle=True, seed=args.seed)
    held_out = run.batches(validation_set, args.batch_size)
    run.print(f"{len(training_set) * args.block_size:,} tokens to train on; ranks: {run.world_size}")
    run.print(f"before training: validation loss {run.evaluate(loss_fn, held_out):.4f}")

    model.train()
    for epoch in range(1, args.epochs + 1):
        for step, batch in enumerate(batches, start=1):
            loss = loss_fn(model, batch)
            loss.backward()
            run.clip_grad_norm(1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step % 10 == 0 or step in (1, len(batches)):
                run.print(f"epoch {epoch}, step {step}/{len(batches)}: loss {loss:.4f}")
        run.print(f"after epoch {epoch}: validation loss {run.evaluate(loss_fn, held_out):.4f}")

    model.eval()
    with run.gathered():  # Every rank enters. Inside, the model is whole and ordinary.
        if run.rank == 0:
            model.save_pretrained(args.output)
            tokenizer.save_pretrained(args.output)
            print(f"Saved to {args.output}. A sample:\n")
            prompt = validation_set[0][None, :8].to(run.device)
            print(generate(model, tokenizer, prompt, args.block_size))
    run.close()


def loss_fn(model, blocks):
    return model(input_ids=blocks, labels=blocks, use_cache=False).loss


def generate(model, tokenizer, prompt, length):
    tokens = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=max(1, min(length, 64) - prompt.shape[1]),
        do_sample=True,
        no_repeat_ngram_size=3,  # Small models fall into loops.
        pad_token_id=tokenizer.eos_token_id,
    )
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


def load(name, block_size):
    transformers.logging.disable_progress_bar()  # Each rank would draw its own.
    try:
        # Small updates are lost in half precision, whatever the weights were saved in.
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        sys.exit(f"Cannot load {name}: {reason}\nGive --model a causal language model's name or folder.")
    if block_size > (longest := getattr(model.config, "max_position_embeddings", block_size)):
        sys.exit(f"{name} reads at most {longest} tokens at once. Pass --block-size {longest} or less.")
    return tokenizer, model


def make_blocks(files, tokenizer, size, encoding=None):
    """Joins the texts and cuts them into rows of `size` tokens. The last tenth is held out."""
    try:
        blocks = sw.data.TextBlocks(files, tokenizer, size, encoding=encoding, tidy=True)
    except sw.ShardwiseError as error:
        sys.exit(str(error))
    if len(blocks) < 2:
        sys.exit(
            "The text fills one block, and none is left to validate on. Add more, or lower --block-size."
        )
    cut = len(blocks) - max(1, len(blocks) // 10)
    return Subset(blocks, range(cut)), Subset(blocks, range(cut, len(blocks)))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, help="plain text files, or folders of them")
    parser.add_argument("--encoding", help="of unmarked files that are not UTF-8, such as cp1252")
    for flag, default, meaning in [
        ("--model", "distilbert/distilgpt2", "a name on the Hugging Face Hub, or a folder"),
        ("--output", Path("finetuned"), "the folder to save to"),
        ("--epochs", 1, "passes over the text"),
        ("--batch-size", 8, "blocks in a step, over all ranks"),
        ("--block-size", 128, "tokens in a block"),
        ("--lr", 5e-5, "the learning rate"),
        ("--seed", 0, "for shuffling, dropout and the sample"),
    ]:
        parser.add_argument(flag, type=type(default), default=default, help=f"{meaning} (default: {default})")
    args = parser.parse_args()
    if not (args.epochs > 0 and args.batch_size > 0 and args.lr > 0 and args.block_size > 1):
        parser.error("--epochs, --batch-size and --lr must be positive, and --block-size at least 2")
    try:
        args.output.mkdir(parents=True, exist_ok=True)  # To fail now, not after the training.
    except OSError as error:
        parser.error(f"cannot make the folder {args.output}: {error.strerror}. Choose another --output")
    return args


if __name__ == "__main__":
    main()

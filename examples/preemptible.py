"""A job that may be stopped at any moment, and goes on from there on any number of ranks.

    python examples/preemptible.py
    shardwise run -n 4 --max-restarts 3 examples/preemptible.py
    sbatch examples/preemptible.sbatch

Send it SIGTERM, or kill it, and start it again: the losses go on as though nothing had happened.
"""

import argparse

import torch
from torch import nn

import shardwise as sw


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--checkpoints", default="ckpt", help="a folder that all ranks can reach")
    parser.add_argument("--output", default="model", help="the folder for the final weights")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    run = sw.distribute(model, optimizer)
    batches = run.batches(spirals(8192), batch_size=64, shuffle=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=args.epochs * len(batches))

    # The model and the optimizer are always saved. All else that changes as the run goes on belongs here.
    state = {"batches": batches, "scheduler": scheduler}
    saved = run.load(args.checkpoints, state, missing_ok=True)
    step = saved["step"] if saved else 0
    run.print(f"Starting at step {step}, with a world size of {run.world_size}")

    for _ in range(batches.epoch, args.epochs):
        for points, arms in batches:
            loss = nn.functional.cross_entropy(model(points), arms)
            loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            step += 1

            stopping = run.should_stop()
            if stopping or step % args.save_every == 0:
                run.print(f"step {step}: loss {loss:.4f}")
                run.save(args.checkpoints, state | {"step": step}, background=not stopping)
            if stopping:
                run.print(f"Stopped at step {step}. Start the job again to go on.")
                return

    run.save(args.checkpoints, state | {"step": step})
    run.export(args.output)
    run.print(f"Finished at step {step}. The weights are in {args.output}")


def spirals(count):
    """Points on the three arms of a spiral, each with the number of its arm."""
    generator = torch.Generator().manual_seed(0)
    arms, radius = torch.arange(count) % 3, torch.rand(count, generator=generator)
    angle = 2 * torch.pi * (arms / 3 + 1.5 * radius) + 0.3 * torch.randn(count, generator=generator)
    points = 3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    return torch.utils.data.TensorDataset(points, arms)


if __name__ == "__main__":
    main()

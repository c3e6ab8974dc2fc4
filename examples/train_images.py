"""Trains a ResNet on your own images. Needs: pip install pillow simplejpeg

Put each class in a folder of its own: photos/cats/1.jpg, photos/dogs/2.png and so on. The same file runs on
one device or on many:

    python examples/train_images.py photos
    shardwise run -n 4 examples/train_images.py photos
"""

import argparse
import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import Subset

import shardwise as sw


def main():
    args = parse_arguments()
    classes, training_set, validation_set = load_images(args.folder, args.size)
    torch.manual_seed(args.seed)
    model = resnet18(len(classes), args.width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.05)

    run = sw.distribute(model, optimizer)
    on_error = "skip" if args.skip_corrupt else "raise"
    batches = run.batches(training_set, args.batch_size, shuffle=True, seed=args.seed, on_error=on_error)
    held_out = run.batches(validation_set, args.batch_size, on_error=on_error)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, max(4, args.epochs * len(batches)))
    run.print(f"{len(training_set):,} images of {len(classes)} classes to train on; ranks: {run.world_size}")

    for epoch in range(1, args.epochs + 1):
        for images, labels in batches:
            F.cross_entropy(model(images), labels).backward()
            run.clip_grad_norm(1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        loss = run.evaluate(loss_and_accuracy, held_out)
        run.print(f"epoch {epoch}: validation loss {loss:.4f}, accuracy {run.metrics['accuracy']:.1%}")

    weights = run.full_state_dict()
    if run.rank == 0:
        save_file(weights, args.output / "model.safetensors")
        (args.output / "classes.json").write_text(json.dumps(classes))
        print(f"Saved to {args.output}.")
    run.close()


def loss_and_accuracy(model, batch):
    images, labels = batch
    logits = model(images)
    accuracy = (logits.argmax(1) == labels).float().mean()
    return sw.Loss(F.cross_entropy(logits, labels), metrics={"accuracy": accuracy})


def load_images(folder, size):
    """Every tenth image is held out, and is not augmented."""
    augmented = sw.data.ImageFiles(folder, transform=sw.data.ImageTransform(size, augment=True))
    plain = sw.data.ImageFiles(folder, transform=sw.data.ImageTransform(size))
    if len(plain.classes) < 2 or len(plain) < 2:
        sys.exit(f"{folder} needs images in at least two folders, one for each class.")
    indices = range(len(plain))
    return plain.classes, Subset(augmented, [i for i in indices if i % 10]), Subset(plain, indices[::10])


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3)
        )
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.body(x) + self.shortcut(x))


def convolution(inputs, outputs, kernel, stride=1):
    # Unlike BatchNorm, GroupNorm needs no communication between the ranks, and works on a single image.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.GroupNorm(4, outputs)
    )


def resnet18(classes, width):
    layers = [
        convolution(3, width, 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        Block(width, width, 1),
        Block(width, width, 1),
    ]
    for channels in (2 * width, 4 * width, 8 * width):
        layers += [Block(channels // 2, channels, 2), Block(channels, channels, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, classes))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds a folder of images for each class")
    parser.add_argument("--skip-corrupt", action="store_true", help="leave out images that cannot be read")
    for flag, default, meaning in [
        ("--output", Path("classifier"), "the folder to save to"),
        ("--epochs", 10, "passes over the images"),
        ("--batch-size", 64, "images in a step, over all ranks"),
        ("--size", 224, "the side of a crop, in pixels"),
        ("--width", 64, "channels in the first stage"),
        ("--lr", 1e-3, "the highest learning rate"),
        ("--seed", 0, "for the weights, shuffling and augmentation"),
    ]:
        parser.add_argument(flag, type=type(default), default=default, help=f"{meaning} (default: {default})")
    args = parser.parse_args()
    if min(args.epochs, args.batch_size, args.size, args.width, args.lr) <= 0 or args.width % 4:
        parser.error("--epochs, --batch-size, --size and --lr must be positive, and --width a multiple of 4")
    try:
        args.output.mkdir(parents=True, exist_ok=True)  # To fail now, not after the training.
    except OSError as error:
        parser.error(f"cannot make the folder {args.output}: {error.strerror}. Choose another --output")
    return args


if __name__ == "__main__":
    try:
        main()
    except (sw.DataError, sw.UsageError) as error:
        sys.exit(str(error))

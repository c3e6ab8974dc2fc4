"""Times the readers beside DALI on the CPU, and beside a DataLoader with Pillow.

    pip install nvidia-dali-cuda130
    python benchmarks/data.py images     # on all cores
    python benchmarks/data.py records    # on one core
    python benchmarks/data.py scaling    # at ten times the data

The contenders take turns, an epoch each, and the medians are compared.
DALI is timed at two settings.
"""

import argparse
import functools
import math
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

import shardwise as sw
from shardwise.data.tfrecord import checksum, header_of

SIDE, MEAN, STD = 224, np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
IMAGE_BATCH, RECORD_BATCH, TOKENS = 64, 256, 128


def write_images(folder, count, quality=93):
    """JPEGs of 500×375 and 125 kB, or 50 kB at quality 70. Noise at every scale stands for detail."""
    noise = np.random.default_rng(0)
    for number in range(count):
        path = folder / f"class{number % 10}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if number >= 40:
            os.link(folder / f"class{number % 10}" / f"{number % 40}.jpg", path)
            continue
        layers = [
            Image.fromarray(noise.integers(0, 256, (375 // n, 500 // n, 3), np.uint8)) for n in (1, 4, 16, 64)
        ]
        pixels = np.mean([layer.resize((500, 375), Image.BICUBIC) for layer in layers], axis=0)
        Image.fromarray(pixels.astype(np.uint8)).save(path, quality=quality)
    return folder


def write_records(folder, count):
    """`Example`s of 128 tokens and a label, with DALI's index."""

    def varint(number):
        return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)

    def field(number, data):
        return varint(number << 3 | 2) + varint(len(data)) + data

    def feature(name, values):
        return field(1, field(1, name) + field(2, field(3, field(1, b"".join(map(varint, values))))))

    def record():
        tokens = random.choices(range(50_257), k=TOKENS)
        payload = field(1, feature(b"tokens", tokens) + feature(b"label", [tokens[0] % 10]))
        return header_of(len(payload)) + payload + checksum(payload)

    random.seed(0)
    records, offset = [record() for _ in range(1000)], 0
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "a.tfrecord", "wb") as data, open(folder / "a.idx", "w") as index:
        for number in range(count):
            size = data.write(records[number % len(records)])
            print(offset, size, file=index)
            offset += size
    return folder / "a.tfrecord"


@functools.cache
def run():
    return sw.distribute(torch.nn.Linear(1, 1))


def our_images(folder):
    dataset = sw.data.ImageFiles(folder, transform=sw.data.ImageTransform(SIDE, augment=True))
    batches = run().batches(dataset, IMAGE_BATCH, shuffle=True)
    return lambda: sum(len(images) for images, _ in batches)


def our_records(path):
    batches = run().batches(sw.data.TFRecords(path), RECORD_BATCH, shuffle=True)
    return lambda: sum(len(batch["tokens"]) for batch in batches)


class PillowImages:
    """What torchvision's RandomResizedCrop, RandomHorizontalFlip, ToTensor and Normalize do."""

    def __init__(self, folder):
        self.files = sorted(folder.glob("*/*.jpg"))
        self.mean, self.std = torch.tensor(np.array([MEAN, STD]), dtype=torch.float32)[..., None, None]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image, box = Image.open(self.files[index]).convert("RGB"), None
        while box is None:
            area, ratio = image.width * image.height * random.uniform(0.08, 1), 0.75 ** random.uniform(-1, 1)
            width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if width <= image.width and height <= image.height:
                left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
                box = (left, top, left + width, top + height)
        image = image.crop(box).resize((SIDE, SIDE), Image.BILINEAR)
        image = image.transpose(Image.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        return pixels.float().div_(255).sub_(self.mean).div_(self.std), 0


def pillow_images(folder, workers):
    loader = DataLoader(
        PillowImages(folder), IMAGE_BATCH, shuffle=True, num_workers=workers, persistent_workers=True
    )
    return lambda: sum(len(images) for images, _ in loader)


def dali_epoch(define, batch_size, threads, count):
    """Its batches stay in DALI's own memory, which spares it the copy into torch."""
    from nvidia.dali import pipeline_def

    pipeline = pipeline_def(define)(batch_size=batch_size, num_threads=threads, device_id=None)
    pipeline.build()

    def epoch():
        return sum(len(pipeline.run()[0]) for _ in range(count // batch_size))

    # DALI reads ahead while the others are timed. Those batches are taken before its clock starts.
    epoch.prepare = lambda: [pipeline.run() for _ in range(pipeline.prefetch_queue_depth)]
    return epoch


def dali_images(folder, count, threads):
    from nvidia.dali import fn, types

    def define():
        jpegs, labels = fn.readers.file(file_root=str(folder), shuffle_after_epoch=True)
        images = fn.decoders.image_random_crop(
            jpegs, device="cpu", random_area=[0.08, 1.0], output_type=types.RGB
        )
        images = fn.resize(images, size=[SIDE, SIDE], interp_type=types.INTERP_LINEAR, antialias=True)
        mean, std = list(MEAN * 255), list(STD * 255)
        return fn.crop_mirror_normalize(images, mean=mean, std=std, mirror=fn.random.coin_flip()), labels

    return dali_epoch(define, IMAGE_BATCH, threads, count)


def dali_records(path, count, shuffles):
    from nvidia.dali import fn, tfrecord

    def define():
        features = {
            "tokens": tfrecord.FixedLenFeature([TOKENS], tfrecord.int64, 0),
            "label": tfrecord.FixedLenFeature([1], tfrecord.int64, 0),
        }
        index = str(path.with_suffix(".idx"))
        read = fn.readers.tfrecord(
            path=str(path), index_path=index, features=features, random_shuffle=shuffles
        )
        return read["tokens"], read["label"]

    return dali_epoch(define, RECORD_BATCH, 1, count)


def race(contenders, rounds):
    """Prints each one's samples a second, and how many times faster the first is."""
    rates = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, epoch in contenders.items():
            getattr(epoch, "prepare", list)()
            started = time.perf_counter()
            rates[name].append(epoch() / (time.perf_counter() - started))
            time.sleep(0.2)  # For any prefetching to end.
    ours = next(iter(rates.values()))[1:]  # The first round warms up.
    for name, (_, *theirs) in rates.items():
        ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
        spread = f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f}–{ratios[-1]:.2f})"
        print(f"{name:32}{statistics.median(theirs):10,.0f}/s  {spread}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["images", "records", "scaling"])
    parser.add_argument("--images", type=int, default=1280)
    parser.add_argument("--records", type=int, default=102_400)
    parser.add_argument("--quality", type=int, default=93)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.what == "images":
            write_images(folder, args.images, args.quality)
            contenders = {"Shardwise": our_images(folder)}
            contenders["DataLoader with Pillow"] = pillow_images(folder, len(cores))
            for threads in (len(cores), 2 * len(cores)):
                contenders[f"DALI, {threads} threads"] = dali_images(folder, args.images, threads)
            race(contenders, args.rounds)
        elif args.what == "records":
            os.sched_setaffinity(0, cores[:1])
            torch.set_num_threads(1)
            path = write_records(folder, args.records)
            contenders = {"Shardwise, shuffled": our_records(path)}
            contenders["DALI, shuffle buffer"] = dali_records(path, args.records, shuffles=True)
            contenders["DALI, in order"] = dali_records(path, args.records, shuffles=False)
            race(contenders, args.rounds)
        else:
            for noun, write, read, most in [
                ("images", write_images, our_images, 2 * args.images),
                ("records", write_records, our_records, 2 * args.records),
            ]:
                sizes = (most, most // 10)
                race({f"{n:,} {noun}": read(write(folder / f"{noun}{n}", n)) for n in sizes}, args.rounds)


if __name__ == "__main__":
    main()

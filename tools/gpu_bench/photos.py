"""The rows for `qnet train` on JPEG files: before, beside and after keeping what was decoded."""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from gpu_bench.rows import Row
from qnet.machine import free_memory, usable_cores

_CLASSES = 1000
_LEAST_RATE = 10_000  # images a second, with nothing kept
_SYNTHETIC = "data.path=synthetic", "data.augment.resized_crop=null"


def photo_rows(photos: Path, batch: int, count: int = 100_000) -> Iterator[Row]:
    """Times of a step, on `count` links to the JPEGs in `photos`. Each link is its own image."""
    with tempfile.TemporaryDirectory() as scratch:
        whole = link_photos(photos, Path(scratch, "whole"), count)
        quarter = link_photos(photos, Path(scratch, "quarter"), count // 4)  # to save time
        half_fits = _share_for(photos, count // 8)

        def steps(epochs: int, *options: str) -> list[float]:
            run = f"run.dir={tempfile.mkdtemp(dir=scratch)}", f"train.batch_size={batch}"
            return [batch / rate for rate in epoch_rates(epochs, *run, *options)]

        resident = statistics.median(steps(8, *_SYNTHETIC, f"data.classes={_CLASSES}")[1:])
        first, second = steps(2, f"data.path={whole}")
        uncached, partly = (
            statistics.mean(steps(3, f"data.path={quarter}", f"data.cache={share:.4f}")[1:])
            for share in (0, half_fits)
        )
        peer = torchvision_step(quarter / "train", batch)
    limit, rate = batch / _LEAST_RATE, f"{_LEAST_RATE:,} images/s"
    yield Row(f"JPEG files, none kept, and {rate}", uncached, limit, 1)
    yield Row("The same, and torchvision's loader without a model", uncached, peer)
    yield Row(f"The first epoch with all warm-up, and {rate}", first, limit, 1)
    yield Row("The second epoch, and resident data", second, resident, 0.85)
    yield Row("The same where half of the set fits", partly, resident)


def _share_for(photos: Path, count: int) -> float:
    """The `data.cache` that holds about so many of these photos."""
    sizes = []
    for photo in photos.iterdir():
        with Image.open(photo) as picture:
            sizes.append(3 * picture.width * picture.height)
    return min(0.5, count * statistics.mean(sizes) / (free_memory() + torch.cuda.mem_get_info()[0]))


def link_photos(photos: Path, folder: Path, count: int) -> Path:
    """A set of links to train on, and two other pictures to evaluate on."""
    for number, photo in enumerate(islice(cycle(sorted(photos.resolve().iterdir())), count)):
        link = folder / "train" / str(number % _CLASSES) / f"{number}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(photo)
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (2, 256, 256, 3))):
        (folder / "val" / str(number)).mkdir(parents=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / "val" / str(number) / "noise.jpg")
    return folder


def epoch_rates(epochs: int, *options: str) -> list[float]:
    """The images a second that `qnet train` reports for its first epochs."""
    command = [sys.executable, "-m", "qnet", "train", "imagenet_bireal18", *options]
    rates, line = [], ""
    with subprocess.Popen(
        [*command, "train.eval_every=99"], stderr=subprocess.PIPE, text=True
    ) as run:
        for line in run.stderr or ():
            if rate := re.search(r"([\d,]+) images/s", line):
                print(line, end="", file=sys.stderr)
                rates.append(float(rate[1].replace(",", "")))
            if len(rates) == epochs:
                run.terminate()
                run.communicate()  # The next run must find the memory free.
                return rates
    sys.exit(f"qnet train stopped: {line}")


def torchvision_step(folder: Path, batch: int) -> float:
    """Seconds a batch at torchvision's best: its own decoder, and uint8 as far as the GPU."""
    from torchvision import datasets, io, transforms

    crop = transforms.RandomResizedCrop(224)
    images = datasets.ImageFolder(folder, crop, loader=lambda file: io.decode_image(file, "RGB"))
    workers = usable_cores()
    loader = DataLoader(
        images, batch, True, num_workers=workers, pin_memory=True, multiprocessing_context="fork"
    )
    times = []
    for x, _ in islice(loader, 6 * workers):  # Workers deliver in rounds, and one warms them up.
        x.cuda(non_blocking=True)
        times.append(time.perf_counter())
    torch.cuda.synchronize()
    return (times[-1] - times[workers - 1]) / (len(times) - workers)

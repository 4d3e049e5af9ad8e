"""The rows for `qnet train` itself: how soon it starts, and how fast it then goes."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from gpu_bench.rows import Row

_DATA = "data.path=synthetic", "data.augment.resized_crop=null"  # resident, so it needs no loader
_EPOCHS = 6  # that are watched, of 4,096 images each. The first two warm up
_TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node=1", "--rdzv-backend=c10d"
_LOOPBACK = "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"


def command_rows(batch: int, float_step: float) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        train = partial(_train, batch, Path(folder))
        (cold, _), (warm, step) = train("cold"), train("warm")
        _, one_rank = train("rank", launcher=(*_TORCHRUN, *_LOOPBACK))
        _, fp16 = train("fp16", "train.precision=fp16")
    yield Row("`qnet train imagenet_bireal18`, a step", step, float_step, 1.3)
    yield Row("The same as one rank under torchrun, against no torchrun", one_rank, step, 0.9)
    yield Row("The same in fp16, against bf16", fp16, step, 0.9)
    for name, seconds, limit in ("an empty", cold, 60), ("a warm", warm, 15):
        yield Row(f"Its start with {name} cache, and the limit", seconds, limit, 1, True, unit="s")


def _train(
    batch: int, folder: Path, run: str, *options: str, launcher: tuple[str, ...] = ()
) -> tuple[float, float]:
    """The seconds until the first epoch has ended, and those of a step in the median epoch."""
    options += *_DATA, f"train.batch_size={batch}", "train.eval_every=99", f"run.dir={folder / run}"
    command = [sys.executable, *launcher, "-m", "qnet", "train", "imagenet_bireal18", *options]
    caches = "QNET_CACHE_DIR", "CUDA_CACHE_PATH"  # NVRTC has one too.
    environment = os.environ | {name: str(folder / name) for name in caches}
    start, ends, rates, line = time.perf_counter(), [], [], ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        for line in process.stderr or ():
            if rate := re.search(r"([\d,]+) images/s", line):
                ends.append(time.perf_counter() - start)
                rates.append(float(rate[1].replace(",", "")))
            if len(rates) == _EPOCHS:
                process.terminate()  # torchrun passes this signal on.
                process.communicate()
                return ends[0], batch / statistics.median(rates[2:])
    sys.exit(f"qnet train stopped: {line}")

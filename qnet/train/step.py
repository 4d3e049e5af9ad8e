"""One optimizer step, replayed from a CUDA graph where that is possible."""

import gc
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from qnet.config import Config
from qnet.errors import QNetError, TrainingError
from qnet.gpu.context import side_stream
from qnet.memory.debugging import is_debugging
from qnet.memory.pool import default_pools
from qnet.nn.quantizers import Calibrated
from qnet.train.distillation import Teacher
from qnet.train.optimizers import Optimizers
from qnet.train.ranks import Ranks

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_WARM_UP_STEPS = 3  # Kernels compile, cuDNN tunes itself and optimizers allocate their state.


class Step:
    """Trains on a batch, and returns its loss, top-1 and top-5 in one tensor on the device."""

    def __init__(
        self,
        model: nn.Module,
        config: Config,
        ranks: Ranks,
        teacher: Teacher | None,
        is_users: bool = False,
    ) -> None:
        self._is_users = is_users  # Such a model may have parameters that a step does not use.
        self.model, self.settings = model, config.train
        self.ranks, self.device = ranks, ranks.device
        self.teacher = None if teacher is None else teacher.to(self.device).eval()
        self.dtype = _autocast_dtype(config.train.precision, self.device)
        self.optimizers = Optimizers(
            model,
            config.optimizer,
            clip_norm=config.train.clip_norm,
            scaled=self.dtype == torch.float16,
        )
        self._parallel: DistributedDataParallel | None = None

    def __call__(self, x: Tensor, targets: Tensor) -> Tensor:
        """`targets` are labels or class probabilities."""
        count, figures = min(self.settings.accumulate, len(x)), []
        parts = list(zip(x.tensor_split(count), targets.tensor_split(count), strict=True))
        if self.ranks.is_distributed and self._parallel is None:
            self._parallel = self._replicate(parts[0][0])
        for number, part in enumerate(parts, 1):
            with self._parallel.no_sync() if self._parallel and number < count else nullcontext():
                figures.append(self._add_gradients(*part, share=len(part[0]) / len(x)))
        self.optimizers.step()
        return torch.stack(figures).sum(0)

    def close(self) -> None:
        """Let go of the ranks' group, even if a traceback keeps this step."""
        self._parallel = None

    @property
    def is_capturable(self) -> bool:
        return (
            self.settings.cuda_graph
            and self.device.type == "cuda"
            and self.dtype != torch.float16  # Loss scaling decides on the host whether to step.
            and not self.ranks.is_distributed
            and not is_debugging()
        )

    def _add_gradients(self, x: Tensor, targets: Tensor, share: float) -> Tensor:
        with self._autocast():
            scores = (self._parallel or self.model)(x)
            loss = F.cross_entropy(scores, targets, label_smoothing=self.settings.label_smoothing)
            if self.teacher is not None:
                loss = self.teacher.mix_into(loss, x, scores)
        self.optimizers.backward(loss * share)
        labels = targets if targets.dim() == 1 else targets.argmax(1)
        hits = 100.0 * (scores.detach().topk(min(5, scores.shape[1])).indices == labels[:, None])
        return share * torch.stack([loss.detach(), hits[:, 0].mean(), hits.sum(1).mean()])

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32)

    def _replicate(self, x: Tensor) -> DistributedDataParallel:
        """Each rank would fit its scales to its own batch, so that happens before the broadcast."""
        if any(isinstance(m, Calibrated) and not m.is_calibrated for m in self.model.modules()):
            buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
            with torch.no_grad(), self._autocast():
                self.model(x)
                for buffer, before in buffers:
                    buffer.copy_(before)
        return DistributedDataParallel(
            self.model, process_group=self.ranks.device_group, find_unused_parameters=self._is_users
        )


class GraphedStep:
    """Launching a step's thousands of small kernels from Python takes longer than running them."""

    def __init__(self, step: Step) -> None:
        self._step, self._warm_ups = step, 0
        self._stream = side_stream(step.device)
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, x: Tensor, targets: Tensor) -> Tensor:
        if self._warm_ups < _WARM_UP_STEPS:
            return self._warm_up(x, targets)
        if self._graph is None:
            self._graph = self._capture(x, targets)
        self._x.copy_(x)
        self._targets.copy_(targets)
        self._graph.replay()
        return self._result

    def _warm_up(self, x: Tensor, targets: Tensor) -> Tensor:
        self._warm_ups += 1
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self._step(x, targets)
        self._stream.synchronize()
        return result

    def _capture(self, x: Tensor, targets: Tensor) -> torch.cuda.CUDAGraph:
        gc.collect()  # Destroying an earlier run's graph in the middle of a capture would break it.
        if pool := default_pools.get(self._step.device):
            pool.trim()
        self._x, self._targets, graph = x.clone(), targets.clone(), torch.cuda.CUDAGraph()
        try:
            # The loader's thread goes on pinning memory meanwhile, which the default mode forbids.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._result = self._step(self._x, self._targets)
        except (QNetError, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            raise TrainingError(
                f"the step cannot be captured in a CUDA graph. Set train.cuda_graph=false. {error}"
            ) from error
        return graph


def _autocast_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16

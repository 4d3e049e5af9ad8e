"""Training batches: from images that live on the device if the set is small, else from workers."""

import math
from collections.abc import Generator, Iterator

import torch
from torch import Tensor

from qnet.config import DataConfig
from qnet.data.augmentation import Augmenter
from qnet.data.crops import RandomCrops
from qnet.data.decoding import Source
from qnet.data.order import Order
from qnet.data.split import Split
from qnet.data.streaming import Streaming, stream
from qnet.data.transfer import to_device
from qnet.images import Preprocess

_AUGMENTING = 0  # a purpose of `Order.random`
_RESIDENT_BYTES = 2**30


def fits_in_memory(split: Split, preprocess: Preprocess) -> bool:
    return len(split) * math.prod(preprocess.shape) <= _RESIDENT_BYTES


def is_streamed(split: Split, preprocess: Preprocess | None, config: DataConfig) -> bool:
    if preprocess is None or config.augment.resized_crop is not None:
        return True  # Each use needs the original: for a new crop, or the user's own transforms.
    return not fits_in_memory(split, preprocess) if config.stream is None else config.stream


class TrainingBatches:
    """Without `streaming`, the split must be loaded already, and goes to the device whole."""

    def __init__(
        self,
        split: Split,
        preprocess: Preprocess | None,
        order: Order,
        augmenter: Augmenter,
        streaming: Streaming | None = None,
        first_mild_step: float = math.inf,
    ) -> None:
        self._first_mild_step = first_mild_step
        self.order, self._streaming, self._augmenter = order, streaming, augmenter
        least_area = augmenter.config.resized_crop
        crops = RandomCrops(preprocess, least_area) if preprocess and least_area else None
        self._source = Source(split, preprocess, crops, augmenter.input_shape)
        resident = () if streaming else (split.images, split.labels)
        self._resident = [torch.tensor(array, device=augmenter.device) for array in resident]

    def of(self, steps: range) -> Generator[tuple[Tensor, Tensor], None, None]:
        """The inputs and targets of these steps, counted from the start of the run."""
        for step, (images, labels) in zip(steps, self._raw(steps), strict=True):
            random = self.order.random(step, _AUGMENTING)
            yield self._augmenter(images, labels, random, step >= self._first_mild_step)

    def _raw(self, steps: range) -> Iterator[tuple[Tensor, Tensor]]:
        device = self._augmenter.device
        if self._streaming:
            yield from stream(self._source, self.order, steps, self._streaming, device)
            return
        images, labels = self._resident
        for step in steps:
            chosen = to_device(self.order.indices(step).copy(), device)
            yield images[chosen], labels[chosen]

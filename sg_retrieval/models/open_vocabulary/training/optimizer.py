"""The training loop that all parts of the model share."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

MIN_STEPS = 100
WARMUP_FRACTION = 0.1

type Penalty = tuple[torch.Tensor, torch.Tensor | float]
"""A parameter, and the strength of its L2 penalty."""


def create_parameter(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, requires_grad=True)


class Chunking(NamedTuple):
    """The examples arrive in `chunk_count` random chunks of similar size, `pass_count` times over."""

    chunk_count: int = 1
    pass_count: int = 1


class ChunkOptimizer:
    """Minimizes a loss summed over all examples, plus half of each parameter's squares times its penalty.

    All chunks share one learning rate cycle, and the work of `epochs` on one chunk: more data needs fewer
    epochs. Every example is used at least once in each pass.
    """

    def __init__(
        self, penalties: Sequence[Penalty], learning_rate: float, epochs: int, chunking: Chunking
    ) -> None:
        self._penalties, self._learning_rate = penalties, learning_rate
        self._chunk_count, self._call_count, self._call_index = chunking.chunk_count, math.prod(chunking), -1
        self._epochs = math.ceil(epochs / self._call_count)
        self._optimizer = torch.optim.Adam([parameter for parameter, _ in penalties], fused=True)

    def _apply_schedule(self, progress: float) -> None:
        """This is PyTorch's `OneCycleLR`, which would need the number of steps before the first chunk."""
        level = (1 + math.cos(np.interp(progress, [0, WARMUP_FRACTION, 1], [-math.pi, 0, math.pi]))) / 2
        self._optimizer.param_groups[0].update(
            lr=self._learning_rate * level, betas=(0.95 - 0.1 * level, 0.999)
        )

    def fit_chunk(
        self, compute_loss: Callable[[torch.Tensor], torch.Tensor], example_count: int, batch_size: int
    ) -> None:
        """`compute_loss` sums over a batch of example indices, which PyTorch's global seed shuffles."""
        self._call_index += 1
        if not example_count:
            return
        batch_count = math.ceil(example_count / batch_size)
        epochs = max(self._epochs, MIN_STEPS // (batch_count * self._call_count))
        batches = (
            batch for _ in range(epochs) for batch in torch.randperm(example_count).tensor_split(batch_count)
        )
        for step, batch in enumerate(batches):
            self._apply_schedule(
                (self._call_index + (step + 0.5) / (epochs * batch_count)) / self._call_count
            )
            for parameter, strength in self._penalties:
                parameter.grad = parameter.detach() * (strength / (example_count * self._chunk_count))
            (compute_loss(batch) / len(batch)).backward()
            self._optimizer.step()

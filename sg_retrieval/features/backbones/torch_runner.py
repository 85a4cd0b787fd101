"""Runs PyTorch networks for the threads that each decode one photo. On a GPU, their photos form batches."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, UInt8

from sg_retrieval.features.runtime import Normalization, Runtime

MAX_GPU_BATCH_SIZE = 32

type BatchFunction[T, R] = Callable[[Sequence[T]], Sequence[R]]


@cache
def _get_device_executor(device: str) -> ThreadPoolExecutor:
    """One thread drives each GPU: cuDNN caches its plans per thread, and MPS is not thread-safe."""
    return ThreadPoolExecutor(1, thread_name_prefix=device)


class _Request[T, R](NamedTuple):
    item: T
    shape: Hashable
    future: Future[R]


class Batcher[T, R]:
    """Collects the items that threads submit while the device is busy, and runs them as one batch.

    An idle device starts at once, so there is no timeout and a single caller is never delayed.
    """

    def __init__(self, run_batch: BatchFunction[T, R], device: str, max_batch_size: int) -> None:
        self.max_batch_size = max_batch_size
        self._run_batch, self._executor = run_batch, _get_device_executor(device)
        self._pending: list[_Request[T, R]] = []
        self._lock = threading.Lock()

    def submit_item(self, item: T, shape: Hashable = None) -> Future[R]:
        """Queue `item`, which is batched only with items of an equal `shape`."""
        request = _Request[T, R](item, shape, Future())
        with self._lock:
            self._pending.append(request)
        # Each call handles at least one pending request, so one call per request leaves none behind.
        self._executor.submit(self._run_next_batch)
        return request.future

    def _run_next_batch(self) -> None:
        with self._lock:
            batch = [request for request in self._pending if request.shape == self._pending[0].shape]
            batch = batch[: self.max_batch_size]
            futures = {request.future for request in batch}
            self._pending = [request for request in self._pending if request.future not in futures]
        if batch:
            self._complete_requests(batch)

    def _complete_requests(self, batch: list[_Request[T, R]]) -> None:
        try:
            results = self._run_batch([request.item for request in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0].future.set_exception(error)
                return
            if isinstance(error, torch.OutOfMemoryError):
                self.max_batch_size = len(batch) // 2
        else:
            for request, result in zip(batch, results, strict=True):
                request.future.set_result(result)
            return
        # Splitting isolates a failing item. It happens outside the handler, whose traceback holds GPU memory.
        self._complete_requests(batch[: len(batch) // 2])
        self._complete_requests(batch[len(batch) // 2 :])


class TorchRunner:
    """Moves networks and pixels to one device and precision, and schedules the calls on that device."""

    def __init__(self, runtime: Runtime) -> None:
        self.device, self.dtype = runtime.device, getattr(torch, runtime.precision)

    def prepare_network[M: torch.nn.Module](self, network: M) -> M:
        return network.eval().requires_grad_(False).to(self.device, self.dtype)

    def normalize_pixels(
        self, images: Sequence[UInt8[np.ndarray, "h w 3"]], normalization: Normalization
    ) -> Float[torch.Tensor, "images 3 h w"]:
        """Return `images` in float32. They are transferred as bytes, a quarter of the size."""
        pixels = torch.from_numpy(np.stack(images)).to(self.device) / 255
        pixels = (pixels - pixels.new_tensor(normalization.mean)) / pixels.new_tensor(normalization.std)
        return pixels.permute(0, 3, 1, 2)

    def wrap_batch_function[T, R](
        self, run_batch: BatchFunction[T, R], max_batch_size: int = MAX_GPU_BATCH_SIZE
    ) -> Callable[[T, Hashable], R]:
        """Return a thread-safe function of one item and its shape, which calls `run_batch`."""
        run_batch = torch.inference_mode()(run_batch)
        # One photo per core is faster than all cores on one photo, and is deterministic.
        torch.set_num_threads(1)
        if self.device == "cpu":
            return lambda item, shape: run_batch([item])[0]
        batcher = Batcher(run_batch, self.device, max_batch_size)
        return lambda item, shape: batcher.submit_item(item, shape).result()

"""Device and precision selection, and the batching that GPUs use, run here on the CPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch

from sg_retrieval.config.schema import Features
from sg_retrieval.core.errors import InputError
from sg_retrieval.features import runtime
from sg_retrieval.features.backbones import owlvit, roi
from sg_retrieval.features.backbones.torch_runner import Batcher
from sg_retrieval.features.runtime import Runtime, resolve_precision
from sg_retrieval.models.linear import compute_products

TIMEOUT = 60


def create_settings(**overrides):
    defaults = {"backbone": "owlvit", "model": "", "photo_size": 64, "precision": "auto", "device": "cpu"}
    return Features(**defaults | overrides)


@pytest.fixture
def install_gpu(monkeypatch):
    """Return a function that makes PyTorch report a GPU, whose kernels work or raise `error`."""

    def install(device, error=None):
        def run_kernel(*_, **__):
            if error:
                raise error
            return torch.zeros(1)

        monkeypatch.setattr(runtime, "_may_have_gpu", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(device))
        monkeypatch.setattr(torch, "ones", run_kernel)

    runtime._detect_device.cache_clear()
    yield install
    runtime._detect_device.cache_clear()


@pytest.mark.parametrize(
    ("overrides", "cpu_flags", "expected"),
    [
        ({}, "avx2", "int8"),
        ({}, "avx512_bf16", "int8"),
        ({"backbone": "roi", "model": "timm/resnet18.a1_in1k"}, "avx2", "float32"),
        ({"backbone": "roi", "model": "timm/convnext_tiny.fb_in22k"}, "avx2", "int8"),
        ({"backbone": "roi", "model": "timm/convnext_tiny.fb_in22k"}, "avx512_bf16", "bfloat16"),
        ({"backbone": "roi", "model": "timm/convnext_tiny_hnf.a2h_in1k"}, "avx2", "float32"),
        ({"backbone": "roi", "model": "timm/convnextv2_tiny.fcmae"}, "avx2", "float32"),
        ({"backbone": "alexnet"}, "avx512_bf16", "bfloat16"),
        ({"device": "cuda:7"}, "avx2", "float16"),
        ({"device": "mps", "precision": "float32"}, "avx2", "float32"),
    ],
)
def test_resolve_precision(tmp_path, monkeypatch, overrides, cpu_flags, expected):
    (tmp_path / "cpuinfo").write_text(f"flags : fpu {cpu_flags}\n")
    monkeypatch.setattr(runtime, "CPU_INFO_FILE", tmp_path / "cpuinfo")
    assert resolve_precision(create_settings(**overrides)) == expected


@pytest.mark.parametrize("overrides", [{"backbone": "roi"}, {"device": "cuda"}])
def test_resolve_precision_rejects_unsupported_int8(overrides):
    with pytest.raises(InputError, match="needs the owlvit backbone on the CPU"):
        resolve_precision(create_settings(precision="int8", **overrides))


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_auto_device_selects_working_gpu(install_gpu, device):
    install_gpu(device)
    assert Runtime.from_settings(create_settings(device="auto")) == (device, "float16")
    assert Runtime.from_settings(create_settings(device="auto", precision="int8")) == ("cpu", "int8")


def test_auto_device_skips_gpu_without_kernels(install_gpu, caplog):
    install_gpu("cuda", RuntimeError("CUDA error: no kernel image is available\nFor debugging consider"))
    assert Runtime.from_settings(create_settings(device="auto")) == ("cpu", "int8")
    assert "no kernel image" in caplog.text
    with pytest.raises(InputError, match=r"The device is cuda.*no kernel image"):
        Runtime.from_settings(create_settings(device="cuda"))


def test_compute_products_skips_gpu_without_kernels(install_gpu, monkeypatch):
    install_gpu("cuda", RuntimeError("CUDA error: no kernel image is available"))
    monkeypatch.setattr("ctypes.util.find_library", lambda name: f"lib{name}.so")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert compute_products(np.float32([[1, 2]]), np.float16([[3, 4]]), "auto").tolist() == [[11]]


def run_while_busy(run_batch, items, max_batch_size):
    """Submit `items` while the device is blocked on another item. Return their futures and batches."""
    started, released, batches = threading.Event(), threading.Event(), []

    def record_batch(batch):
        if batch == [None]:
            started.set()
            return [released.wait(TIMEOUT)]
        batches.append(batch)
        return run_batch(batch)

    batcher = Batcher(record_batch, "cpu", max_batch_size)
    batcher.submit_item(None)
    assert started.wait(TIMEOUT)
    futures = [batcher.submit_item(item, len(item)) for item in items]
    released.set()
    for future in futures:
        future.exception(TIMEOUT)
    return futures, batches


def test_batcher_groups_pending_items_by_shape():
    items = ["a", "bb", "c", "d", "ee", "f"]
    futures, batches = run_while_busy(lambda batch: [item.upper() for item in batch], items, 3)
    assert batches == [["a", "c", "d"], ["bb", "ee"], ["f"]]
    assert [future.result() for future in futures] == ["A", "BB", "C", "D", "EE", "F"]


def test_batcher_isolates_failing_item():
    futures, _ = run_while_busy(lambda batch: list(map(int, batch)), "12x4", 4)
    assert [future.result() for future in futures if not future.exception()] == [1, 2, 4]
    assert isinstance(futures[2].exception(), ValueError)


def test_batcher_reduces_batch_size_when_out_of_memory():
    def run_batch(batch):
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return batch

    futures, batches = run_while_busy(run_batch, "abcdefgh", 4)
    assert [future.result() for future in futures] == list("abcdefgh")
    assert list(map(len, batches)) == [4, 2, 2, 2, 2]


def test_batcher_returns_each_threads_own_result():
    batcher = Batcher(lambda batch: [-item for item in batch], "cpu", 5)
    with ThreadPoolExecutor(8) as executor:
        results = executor.map(lambda item: batcher.submit_item(item, item % 3).result(TIMEOUT), range(300))
        assert list(results) == [-item for item in range(300)]


@pytest.mark.usefixtures("export_directory")
def test_owlvit_batch_matches_onnx(tiny_directories, photos):
    reference = owlvit.OnnxNetworks(*tiny_directories, 96, Runtime("cpu", "float32"))
    # Any device but "cpu" goes through the batcher, as a GPU does.
    networks = owlvit.TorchNetworks(*tiny_directories, 96, Runtime("cpu:0", "float32"))
    batch = [
        owlvit.Inputs(*(np.asarray(photo.resize((size, size))) for size in (96, 64))) for photo in photos
    ]
    with ThreadPoolExecutor(len(batch)) as executor:
        results = [*networks.compute_batch(batch), *executor.map(networks.compute_outputs, batch)]
    for inputs, outputs in zip(batch * 2, results, strict=True):
        for actual, expected in zip(outputs, reference.compute_outputs(inputs), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_roi_batch_matches_single_photos(tmp_path, photos):
    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    backbone = roi.Backbone(tmp_path, create_settings(backbone="roi", precision="float32"))
    squares = [photo.resize((64, 64)) for photo in photos]
    for square, maps in zip(
        squares, backbone.network.compute_batch(list(map(np.asarray, squares))), strict=True
    ):
        expected = backbone.describe(square, np.array([[0, 0, 1, 1]], np.float32)).maps
        for index in range(2):
            np.testing.assert_allclose(maps[index], expected[f"stage {index}"], atol=5e-3)

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models import AlexNet_Weights

from sg_retrieval.config.schema import Features, FineTuning
from sg_retrieval.core.errors import InputError
from sg_retrieval.features.backbones import fine_tuning
from sg_retrieval.features.backbones.alexnet import (
    FC7_WIDTH,
    PhotoBoxes,
    load_pretrained_network,
    upload_pixels,
    warp_boxes,
)
from sg_retrieval.features.backbones.fine_tuning import (
    BACKGROUND,
    PhotoWindows,
    TrainingPhotos,
    fine_tune_network,
    label_windows,
    sample_batch,
)
from sg_retrieval.features.backbones.torch_runner import TorchRunner
from sg_retrieval.features.runtime import Runtime


def test_sample_batch_has_32_objects_and_96_backgrounds(tmp_path):
    annotated = np.array([[0, 0, 0.5, 0.5]])
    proposals = np.array([[0, 0, 0.5, 0.4], [0, 0, 0.5, 0.2], [0.6, 0.6, 0.2, 0.2]])  # IoU 0.8, 0.4 and 0.
    windows = label_windows(tmp_path, proposals, annotated, np.array([6]))
    assert windows.classes.tolist() == [7, 7, BACKGROUND]
    settings = FineTuning(steps=1, foreground=32, background=96, learning_rate=1)
    classes = np.concatenate(
        [
            part.classes
            for part in sample_batch(
                TrainingPhotos(3, 8, lambda index: windows), settings, np.random.default_rng(0)
            )
        ]
    )
    assert ((classes == 7).sum(), (classes == BACKGROUND).sum()) == (32, 96)


def test_warp_boxes_matches_pillow():
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)).resize((800, 600))
    # 195 of the 227 pixels are the box, so this one's margin is 32 pixels wide and 16 high.
    box = np.array([[100 / 800, 200 / 600, 390 / 800, 195 / 600]])
    expected = np.asarray(photo.resize((227, 227), Image.Resampling.BILINEAR, (68, 184, 522, 411)))
    pixels = torch.tensor(np.asarray(photo)).permute(2, 0, 1)[None].float()
    assert np.abs(warp_boxes(pixels, box, 227)[0].permute(1, 2, 0).numpy() - expected).max() < 2


def test_warp_boxes_pads_border_with_mean():
    photo = PhotoBoxes.from_photo(Image.new("RGB", (780, 780), "white"), np.array([[0, 0, 1, 1.0]]))
    pixels = upload_pixels(photo, TorchRunner(Runtime("cpu", "float32")))
    red = warp_boxes(pixels, photo.boxes, 227)[0, 0].numpy()
    expected = np.pad(np.full((195, 195), (1 - 0.485) / 0.229), 16)
    # RoI align extends the photo by up to one pixel, which blurs the boundary between the two.
    is_boundary = np.isin(np.arange(227), [15, 211])
    np.testing.assert_allclose(
        red[~is_boundary][:, ~is_boundary], expected[~is_boundary][:, ~is_boundary], atol=1e-4
    )


@pytest.fixture
def train_network(tmp_path):
    """Return a function that trains a small network for 10 steps, and returns its losses and weights."""
    photo = Image.new("RGB", (64, 64), "blue")
    photo.paste("red", (0, 0, 32, 64))
    photo.save(tmp_path / "photo.png")
    features = Features(backbone="alexnet", model="random", photo_size=64, precision="auto", device="cpu")
    settings = FineTuning(steps=10, foreground=1, background=1, learning_rate=1e-3)

    def train(max_load_count=None):
        loaded_indices = []

        def load_windows(index):
            loaded_indices.append(index)
            if max_load_count and len(loaded_indices) > max_load_count:
                raise TimeoutError
            boxes = np.array([[0.1, 0.2, 0.2 + index / 4e5, 0.5], [0.7, 0.2, 0.2, 0.5]], np.float32)
            return PhotoWindows(tmp_path / "photo.png", boxes, np.array([1, BACKGROUND]))

        torch.manual_seed(0)
        network = torch.nn.Sequential(
            torch.nn.AdaptiveAvgPool2d(1),
            torch.nn.Flatten(),
            torch.nn.Linear(3, FC7_WIDTH),
            torch.nn.Dropout(),
        )
        photos = TrainingPhotos(100_000, 2, load_windows)
        losses = fine_tune_network(network, photos, features, settings, 1, tmp_path / "checkpoint")
        return losses, network[2].weight.tolist()

    return train


def test_fine_tune_network_learns_and_loads_only_sampled_photos(train_network):
    losses, _ = train_network(max_load_count=10 * 8)
    assert len(losses) == 10
    assert losses[-1] < losses[0] / 4


def test_resumed_fine_tuning_equals_uninterrupted_one(train_network, monkeypatch):
    expected = train_network()
    monkeypatch.setattr(fine_tuning, "CHECKPOINT_INTERVAL", 0)
    # Each attempt can load four batches, and the learning rate drops during the second.
    for _ in range(2):
        with pytest.raises(TimeoutError):
            train_network(max_load_count=4 * 8)
    assert train_network(max_load_count=2 * 8) == expected


def test_load_pretrained_network_rejects_wrong_hash(tmp_path, monkeypatch):
    download = tmp_path / "alexnet-owt-7be5be79.pth"
    download.write_bytes(b"not the published weights")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(AlexNet_Weights.IMAGENET1K_V1.value, "url", download.as_uri())
    with pytest.raises(InputError, match="invalid hash value"):
        load_pretrained_network("torchvision")

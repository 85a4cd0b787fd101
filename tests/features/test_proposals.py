import numpy as np
import pytest
import torch
import torchvision
from PIL import Image, ImageDraw

from sg_retrieval.config.schema import Proposals
from sg_retrieval.core.boxes import compute_iou_matrix, to_corners
from sg_retrieval.features.backbones.pooling import align_boxes
from sg_retrieval.features.proposals.gop import compute_proposals
from sg_retrieval.features.suppression import suppress_overlaps

PROPOSALS = Proposals(superpixels=1000, seeds=130, max_overlap=0.6, max_boxes=20)


def sample_boxes(seed, count):
    return (
        np.random.default_rng(seed)
        .uniform([0.1, 0.1, 0.05, 0.05], [0.5, 0.5, 0.4, 0.4], (count, 4))
        .astype(np.float32)
    )


def test_compute_proposals_finds_shapes_in_noise():
    annotated = np.array([[0.1, 0.1, 0.3, 0.25], [0.6, 0.5, 0.15, 0.4], [0.0, 0.7, 0.4, 0.3]])
    photo = Image.new("RGB", (400, 300), "grey")
    for corners, color in zip(
        to_corners(annotated) * [400, 300, 400, 300], ("red", "navy", "gold"), strict=True
    ):
        ImageDraw.Draw(photo).ellipse(corners.tolist(), color)
    noisy = np.clip(np.asarray(photo) + np.random.default_rng(0).normal(0, 8, (300, 400, 3)), 0, 255)
    assert (
        compute_iou_matrix(
            annotated, compute_proposals(Image.fromarray(noisy.astype(np.uint8)), PROPOSALS)
        ).max(axis=1)
        > 0.7
    ).all()


@pytest.mark.parametrize("size", [(1, 1), (5000, 3), (64, 64)])
def test_compute_proposals_stays_inside_blank_photo(size):
    boxes = compute_proposals(Image.new("RGB", size), PROPOSALS)
    assert boxes[0].tolist() == [0, 0, 1, 1]
    assert (boxes[:, 2:] > 0).all()
    assert to_corners(boxes).max() <= 1 + 1e-6


@pytest.mark.parametrize("seed", range(5))
def test_suppress_overlaps_matches_torchvision(seed):
    boxes = sample_boxes(seed, 60)
    corners = torch.from_numpy(to_corners(boxes))
    np.testing.assert_allclose(
        compute_iou_matrix(boxes, boxes), torchvision.ops.box_iou(corners, corners), atol=1e-5
    )
    assert (
        suppress_overlaps(boxes, 0.4, 15).tolist()
        == torchvision.ops.nms(corners, -torch.arange(60.0), 0.4)[:15].tolist()
    )


def test_align_boxes_matches_densely_sampled_roi_align():
    maps = torch.randn(4, 10, 14, generator=torch.Generator().manual_seed(0))
    corners = torch.from_numpy(to_corners(sample_boxes(0, 20)))
    expected = torchvision.ops.roi_align(
        maps[None], [corners * torch.tensor([14, 10, 14, 10])], 1, sampling_ratio=64, aligned=True
    )
    np.testing.assert_allclose(
        align_boxes(maps.permute(1, 2, 0).numpy(), sample_boxes(0, 20)), expected.flatten(1), atol=5e-3
    )

"""The exported graphs against transformers on small random checkpoints, and the cache of exports."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image

from sg_retrieval.config.schema import Features
from sg_retrieval.core.cancellation import CancelledError, run_cancellable
from sg_retrieval.core.errors import InputError
from sg_retrieval.features.backbones.owlvit import Backbone
from sg_retrieval.features.export import networks
from sg_retrieval.features.export.graph import NORMALIZED_RANGE, GraphBuilder, Linear, quantize_weight
from sg_retrieval.features.text_encoders import CaptionEncoder, PhraseEncoder

pytestmark = pytest.mark.usefixtures("export_directory")

TEXTS = ["a dog on a red sofa", "dog", "", "very " * 80 + "long", "man's café"]


@pytest.mark.parametrize(
    ("precision", "size", "tolerance"),
    [("float32", 64, 2e-3), ("float32", 100, 2e-3), ("int8", 64, 0.05), ("bfloat16", 100, 0.05)],
)
@torch.inference_mode()
def test_backbone_matches_transformers(tiny_directories, photos, precision, size, tolerance):
    square = photos[0].resize((size, size), Image.Resampling.BICUBIC)
    pixels = transformers.OwlViTImageProcessor(do_resize=False)(square, return_tensors="pt").pixel_values
    detector = transformers.OwlViTForObjectDetection.from_pretrained(tiny_directories[0])
    expected = detector(torch.tensor([[49406, 1929, 49407]]), pixels, interpolate_pos_encoding=True)
    thumbnail = square.resize((64, 64), Image.Resampling.BICUBIC)
    pixels = transformers.SiglipImageProcessor(do_resize=False)(thumbnail, return_tensors="pt").pixel_values
    pooled = transformers.SiglipVisionModel.from_pretrained(tiny_directories[1])(pixels).pooler_output

    settings = Features(backbone="owlvit", model="", photo_size=size, precision=precision, device="cpu")
    regions = Backbone(*tiny_directories, settings).describe(photos[0])
    encoder = PhraseEncoder(tiny_directories[0], "float32")
    weights = np.append(encoder.embed(["dog"])[0] @ encoder.load_text_to_box(), 1)
    corners = transformers.image_transforms.center_to_corners_format(expected.pred_boxes[0]).clip(0, 1)

    np.testing.assert_allclose(
        regions.features @ weights, expected.logits.ravel(), atol=tolerance, rtol=tolerance
    )
    np.testing.assert_allclose(regions.boxes[:, :2], corners[:, :2], atol=tolerance)
    np.testing.assert_allclose(regions.boxes[:, 2:], corners[:, 2:] - corners[:, :2], atol=tolerance)
    np.testing.assert_allclose(regions.whole_photo, pooled[0] / pooled.norm(), atol=tolerance)


@torch.inference_mode()
def test_float32_caption_encoder_matches_transformers(tiny_directories, pretrained_directories):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained_directories[1])
    ids = tokenizer(TEXTS, padding="max_length", truncation=True, return_tensors="pt").input_ids
    pooled = transformers.SiglipTextModel.from_pretrained(tiny_directories[1])(ids).pooler_output
    vectors = CaptionEncoder(tiny_directories[1], "float32").embed(TEXTS)
    np.testing.assert_allclose(vectors, torch.nn.functional.normalize(pooled), atol=1e-4)


@pytest.mark.parametrize(("encoder_type", "index"), [(PhraseEncoder, 0), (CaptionEncoder, 1)])
def test_embed_is_independent_of_batch(tiny_directories, encoder_type, index):
    encoder = encoder_type(tiny_directories[index])
    expected = np.vstack([encoder.embed([text]) for text in TEXTS])
    np.testing.assert_allclose(encoder.embed(TEXTS * 8), np.tile(expected, (8, 1)), atol=1e-6)
    assert encoder.embed([]).shape == (0, 48)


def test_embed_stops_when_cancelled(tiny_directories):
    encoder, cancel_event = PhraseEncoder(tiny_directories[0]), threading.Event()
    cancel_event.set()
    with pytest.raises(CancelledError):
        run_cancellable(lambda: encoder.embed(TEXTS), cancel_event)


def test_integer_product_does_not_saturate():
    """The largest input code meets columns of equal weights, the worst case for 16-bit pair sums."""
    weight = np.random.default_rng(0).normal(size=(64, 16)).astype(np.float32)
    weight[:, :2] = [1, -1]
    graph = GraphBuilder(quantized=True)
    inputs = graph.add_input("inputs", np.float32, [4, 64])
    (outputs,) = graph.add_normalized_linears(inputs, Linear(weight, np.zeros(16, np.float32)))
    session = onnxruntime.InferenceSession(graph.build_model(outputs=outputs).SerializeToString())
    values = np.full((4, 64), NORMALIZED_RANGE, np.float32)
    codes, scales = quantize_weight(weight)
    np.testing.assert_allclose(session.run(None, {"inputs": values})[0], values @ (codes * scales), atol=1e-3)
    np.testing.assert_allclose(codes * scales, weight, atol=0.03)


@pytest.fixture
def export_calls(monkeypatch):
    calls = []

    def record_export(*arguments):
        calls.append(arguments)
        return networks.build_siglip_text_encoder(*arguments)

    monkeypatch.setitem(networks.BUILDERS, "siglip_text", record_export)
    return calls


def test_concurrent_loads_export_once(tiny_directories, export_calls):
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(CaptionEncoder, [tiny_directories[1]] * 3))
    assert len(export_calls) == 1


@pytest.mark.parametrize("pattern", ["*.onnx", "*.data", "*.json"])
@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[: len(content) // 2] + bytes(16) + content[len(content) // 2 + 16 :],
    ],
    ids=["empty", "truncated", "zeroed"],
)
def test_damaged_export_is_replaced(tiny_directories, export_directory, corrupt_bytes, pattern):
    expected = CaptionEncoder(tiny_directories[1]).embed(TEXTS)
    (path,) = export_directory.rglob(pattern)
    content = path.read_bytes()
    path.write_bytes(corrupt_bytes(content))
    np.testing.assert_array_equal(CaptionEncoder(tiny_directories[1]).embed(TEXTS), expected)
    assert path.read_bytes() == content


def test_replaced_checkpoint_is_exported_again(tiny_directories, tmp_path):
    directory = shutil.copytree(tiny_directories[1], tmp_path / "siglip")
    original = CaptionEncoder(directory).embed(TEXTS)
    network = transformers.SiglipModel.from_pretrained(tiny_directories[1]).requires_grad_(False)
    for weight in network.text_model.head.parameters():
        weight.neg_()
    network.save_pretrained(directory)
    np.testing.assert_allclose(CaptionEncoder(directory).embed(TEXTS), -original, atol=1e-6)


def test_unwritable_cache_warns_and_loads(tiny_directories, export_directory, caplog):
    export_directory.touch()
    assert CaptionEncoder(tiny_directories[1]).embed(["dog"]).shape == (1, 48)
    assert "Cannot write" in caplog.text


def test_wrong_model_directory_is_reported(tiny_directories, tmp_path):
    with pytest.raises(InputError, match="does not hold the owlvit_text network"):
        PhraseEncoder(tiny_directories[1])
    with pytest.raises(InputError, match=r"needs model\.safetensors"):
        PhraseEncoder(tmp_path)

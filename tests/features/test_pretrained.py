"""The default int8 path on the real checkpoints, against the float32 forward passes of transformers."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from sg_retrieval.config.schema import Features
from sg_retrieval.core.boxes import compute_iou_matrix
from sg_retrieval.features.extraction import get_shared_backbone
from sg_retrieval.features.text_encoders import CaptionEncoder, PhraseEncoder

SETTINGS = Features(backbone="owlvit", model="", photo_size=768, precision="auto", device="cpu")
TEXTS = ["red circle", "Blue rectangle", "man's café, no. 42", "very " * 80 + "long"]
CIRCLE_BOX = np.array([[0.1, 0.2, 0.3, 0.4]])


@pytest.fixture(scope="module")
def photo():
    image = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(image).ellipse((40, 60, 160, 180), "red")
    ImageDraw.Draw(image).rectangle((230, 120, 360, 270), "blue")
    return image


@pytest.fixture(scope="module")
def regions(pretrained_directories, photo):
    return get_shared_backbone(pretrained_directories, SETTINGS).describe(photo, None)


@torch.inference_mode()
def test_int8_features_match_owlvit_logits(pretrained_directories, photo, regions):
    directory = pretrained_directories[0]
    processor = transformers.AutoProcessor.from_pretrained(directory)
    inputs = processor(text=TEXTS, images=photo, truncation=True, return_tensors="pt")
    expected = transformers.OwlViTForObjectDetection.from_pretrained(directory)(**inputs)
    encoder = PhraseEncoder(directory)
    vectors = encoder.embed(TEXTS)
    logits = regions.features[:, :-1] @ (vectors @ encoder.load_text_to_box()).T + regions.features[:, -1:]

    assert (vectors * expected.text_embeds[0].numpy()).sum(axis=1).min() > 0.99
    assert np.abs(logits.max(axis=0) - expected.logits[0].numpy().max(axis=0)).mean() < 0.15
    assert compute_iou_matrix(CIRCLE_BOX, regions.boxes)[0, logits[:, 0].argmax()] > 0.9


@torch.inference_mode()
def test_int8_embeddings_match_siglip(pretrained_directories, photo, regions):
    directory = pretrained_directories[1]
    processor = transformers.AutoProcessor.from_pretrained(directory)
    inputs = processor(text=TEXTS, images=photo, padding="max_length", truncation=True, return_tensors="pt")
    expected = transformers.SiglipModel.from_pretrained(directory)(**inputs)
    encoder = CaptionEncoder(directory)

    assert (encoder.embed(TEXTS) * expected.text_embeds.numpy()).sum(axis=1).min() > 0.998
    assert regions.whole_photo @ expected.image_embeds[0].numpy() > 0.99
    assert list(map(encoder.count_tokens, TEXTS)) == list(map(len, processor.tokenizer(TEXTS).input_ids))


def test_text_encoders_import_no_heavy_library(pretrained_directories):
    PhraseEncoder(pretrained_directories[0])
    script = (
        "import sys, pathlib; from sg_retrieval.features.text_encoders import PhraseEncoder;"
        "PhraseEncoder(pathlib.Path(sys.argv[1])).embed(['dog']); print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, pretrained_directories[0]], text=True)
    assert set(output.split()) & {"torch", "transformers", "onnx", "scipy", "PIL", "huggingface_hub"} == set()

import shutil

import numpy as np
import pytest
from PIL import Image

from sg_retrieval.features import hub


@pytest.fixture(scope="session")
def pretrained_directories():
    return hub.download_model("google/owlvit-base-patch32"), hub.download_model(
        "google/siglip-base-patch16-224"
    )


@pytest.fixture(scope="session")
def tiny_directories(tmp_path_factory, pretrained_directories):
    """Checkpoints of a small random OWL-ViT and SigLIP, with the real tokenizers."""
    import torch
    import transformers

    torch.manual_seed(0)
    encoder = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 3}
    image_encoder = encoder | {"image_size": 64, "patch_size": 16}
    networks = (
        transformers.OwlViTForObjectDetection(
            transformers.OwlViTConfig(text_config=encoder, vision_config=image_encoder, projection_dim=48)
        ),
        transformers.SiglipModel(transformers.SiglipConfig(text_config=encoder, vision_config=image_encoder)),
    )
    directories = tmp_path_factory.mktemp("owlvit"), tmp_path_factory.mktemp("siglip")
    for network, directory, pretrained in zip(networks, directories, pretrained_directories, strict=True):
        for name, weight in network.named_parameters():
            # The default initialization has zero biases and unit scales, which would hide folding errors.
            torch.nn.init.normal_(weight, float("norm" in name and name.endswith("weight")), 0.1)
        network.save_pretrained(directory)
        for name in ("vocab.json", "merges.txt", "tokenizer.json"):
            if (pretrained / name).exists():
                shutil.copyfile(pretrained / name, directory / name)
    return directories


@pytest.fixture
def export_directory(tmp_path, monkeypatch):
    """Keep the exports of test checkpoints out of the user's cache."""
    directory = tmp_path / "exports"
    monkeypatch.setattr("sg_retrieval.features.export.sessions.get_export_directory", lambda: directory)
    return directory


@pytest.fixture(scope="session")
def photos():
    """Smooth random photos of one size."""
    pixels = np.random.default_rng(0).integers(0, 256, (3, 6, 8, 3), np.uint8)
    return [Image.fromarray(part).resize((400, 300)) for part in pixels]

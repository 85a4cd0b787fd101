"""Indexing and text encoding with the `modern` networks, beside a plain float32 loop over transformers.

It also reports how far the features of the default precision are from the plain loop's.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.measure import print_comparison, print_durations, print_measurement, time_calls
from sg_retrieval.core.photo_files import scan_photos
from sg_retrieval.core.photos import open_photo
from sg_retrieval.features.runtime import CPU_INFO_FILE, Runtime
from sg_retrieval.features.text_encoders import CaptionEncoder, PhraseEncoder
from sg_retrieval.search.builder import update_index
from sg_retrieval.search.model import DEFAULT_PACK, Model

NAMES = ["person", "dog", "car", "tree", "table", "chair", "building", "shirt", "window", "sign"]
MIN_LIKELY_LOGIT = -4
COMPARED_PHOTO_COUNT = 8


class PlainLoop:
    """What the model cards suggest: float32, all cores, one photo at a time."""

    def __init__(self, detector: Path, whole_photo: Path, device: str) -> None:
        self.device = device
        self.detector = transformers.OwlViTForObjectDetection.from_pretrained(detector).to(device)
        self.siglip = transformers.SiglipVisionModel.from_pretrained(whole_photo).to(device)
        self.processors = [
            transformers.AutoImageProcessor.from_pretrained(path) for path in (detector, whole_photo)
        ]

    @torch.inference_mode()
    def extract_features(self, photo: Image.Image) -> tuple[torch.Tensor, torch.Tensor]:
        """Return OWL-ViT's box states and SigLIP's embedding."""
        inputs = [processor(photo, return_tensors="pt").to(self.device) for processor in self.processors]
        grid, _ = self.detector.image_embedder(**inputs[0])
        self.detector.box_predictor(grid.flatten(1, 2), grid)
        return grid.flatten(1, 2), self.siglip(**inputs[1]).pooler_output[0].cpu()


def time_indexing(paths: list[Path], plain_loop: PlainLoop, networks: tuple[Path, ...]) -> None:
    """Both sides load their networks and process `paths[0]` before they are timed."""
    torch.set_num_threads(os.process_cpu_count())
    plain_seconds = time_calls(lambda path: plain_loop.extract_features(open_photo(path)), paths)[1:].mean()
    with tempfile.TemporaryDirectory() as directory:
        photos, index = Path(directory, "photos"), Path(directory, "index")
        photos.mkdir()
        for count in (1, len(paths)):
            for number, path in enumerate(paths[:count]):
                if not (copy := photos / f"{number}{path.suffix}").exists():
                    shutil.copyfile(path, copy)
            (elapsed,) = time_calls(
                lambda _: update_index(photos, index, device=plain_loop.device, networks=networks), [None]
            )
    print_comparison(f"Indexing, per photo of {len(paths) - 1}", elapsed / (len(paths) - 1), plain_seconds)


@torch.inference_mode()
def compare_features(paths: list[Path], plain_loop: PlainLoop, model: Model) -> None:
    encoder = PhraseEncoder(model.networks[0], "float32")
    vectors = encoder.embed(NAMES)
    weights = np.column_stack([vectors @ encoder.load_text_to_box(), np.ones(len(NAMES))])
    differences, cosines = [], []
    for path in paths:
        # Both sides get the resized photo, so that their resampling does not differ.
        photo = open_photo(path).resize((model.features.photo_size,) * 2, Image.Resampling.BICUBIC)
        states, embedding = plain_loop.extract_features(photo)
        logits, _ = plain_loop.detector.class_predictor(states, torch.tensor(vectors[None]).to(states))
        expected = logits[0].amax(dim=0).cpu().numpy()
        regions = model.extract_regions(photo)
        actual = (regions.features @ weights.T).max(axis=0)
        differences.extend(abs(actual - expected)[expected > MIN_LIKELY_LOGIT])
        cosines.append(regions.whole_photo @ (embedding / embedding.norm()).numpy())
    print_measurement(
        "Best logit of each likely name, against float32", f"mean change {np.mean(differences):.3f}"
    )
    print_measurement("Whole-photo embedding, against float32", f"mean cosine {np.mean(cosines):.4f}")


def time_text_encoders(model: Model) -> None:
    def load_encoders(_: object) -> tuple[PhraseEncoder, CaptionEncoder]:
        return PhraseEncoder(model.networks[0]), CaptionEncoder(model.networks[1])

    phrases, captions = load_encoders(None)

    def encode_query(name: str) -> None:
        phrases.embed([name, "red", f"red {name}", "street", "next to"])
        captions.embed([f"a red {name} next to a street"])

    print_durations("Loading both text encoders", time_calls(load_encoders, range(3)))
    print_durations("Encoding one sentence and five phrases", time_calls(encode_query, NAMES))


def print_processor() -> None:
    lines = CPU_INFO_FILE.read_text().splitlines() if CPU_INFO_FILE.exists() else []
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    flags = {"avx2", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8"} & set(
        fields.get("flags", "").split()
    )
    print_measurement("Processor", " ".join([fields.get("model name", "unknown"), *sorted(flags)]))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.networks", description=__doc__)
    parser.add_argument("--dataset", type=Path, required=True, help="any directory of photos")
    parser.add_argument("--photos", type=int, default=40, help="the number of timed photos")
    parser.add_argument("--device", default="cpu", help="for both sides: cpu, cuda or mps")
    arguments = parser.parse_args()
    all_paths = scan_photos(arguments.dataset).paths
    sample = np.random.default_rng(0).permutation(len(all_paths))[: arguments.photos + 1]
    paths = [all_paths[index] for index in sample]

    transformers.logging.set_verbosity_error()
    model = Model(DEFAULT_PACK, arguments.device)
    plain_loop = PlainLoop(*model.networks, arguments.device)
    print_processor()
    print_measurement("Device and precision", " ".join(Runtime.from_settings(model.features)))
    print_measurement("Threads of the plain loop", os.process_cpu_count())
    time_indexing(paths, plain_loop, model.networks)
    compare_features(paths[:COMPARED_PHOTO_COUNT], plain_loop, model)
    time_text_encoders(model)


if __name__ == "__main__":
    main()

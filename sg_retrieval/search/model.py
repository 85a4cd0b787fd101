"""A pack, with the pretrained networks that it was trained on."""

import hashlib
import json
import logging
import threading
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydantic import ValidationError

from sg_retrieval.config.schema import Features
from sg_retrieval.core import store
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.core.hashing import compute_file_digest
from sg_retrieval.features import hub
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings
from sg_retrieval.models.open_vocabulary.pack import Pack
from sg_retrieval.models.open_vocabulary.photo_batch import summarize_photos

if TYPE_CHECKING:
    from PIL import Image

    from sg_retrieval.models.open_vocabulary.graph_encoder import GraphEncoder

DEFAULT_PACK = Path(__file__).with_name("default_pack.h5")
RELEASED_PACK_DIGESTS = frozenset(
    {
        "d3d90ef6fa0657bf73e76f81fb99963638254e535328e312cda6c73f8308c48a",
        "9903cf062f14cb144da6f999aa2cef292ee07675abb40085dacd58a258b8deab",
    }
)
"""The SHA-256 of each released built-in pack. An index with one of these opens with `DEFAULT_PACK`."""
DERIVATION_VERSION = 2
"""Increment this when `derive_arrays` changes its result for an unchanged pack."""
NETWORK_FILES = {
    "owlvit": ("config.json", "model.safetensors", "vocab.json", "merges.txt"),
    "siglip": ("config.json", "model.safetensors", "tokenizer.json"),
}
"""Each network's `model_type`, in order, and the files that it needs."""

logger = logging.getLogger(__name__)
_encoder_lock = threading.Lock()


def derive_arrays(pack: Pack, selected_regions: Sequence[Regions]) -> dict[str, np.ndarray]:
    """Compute the arrays that an index caches for `pack`, from each photo's stored boxes and features.

    Each array has one row per photo, so an array with a box axis must pad it to a fixed length.
    """
    return summarize_photos(pack.potentials, selected_regions)


def is_built_in_pack(pack_digest: str) -> bool:
    return pack_digest in RELEASED_PACK_DIGESTS or pack_digest == compute_file_digest(DEFAULT_PACK)


def _check_network_directory(directory: Path, expected_type: str, revision: str) -> None:
    try:
        model_type = json.loads((directory / "config.json").read_bytes())["model_type"]
    except OSError, ValueError, KeyError, TypeError:
        raise InputError(f"{directory}: holds no config.json with a model_type.") from None
    if model_type != expected_type:
        raise InputError(f"{directory}: holds a model of type {model_type!r}, not {expected_type!r}.")
    for name in NETWORK_FILES[expected_type]:
        if not (directory / name).is_file():
            raise InputError(f"{directory}: holds no {name}.")
    hub.check_model_directory(directory, revision)


@lru_cache(maxsize=1)
def _load_graph_encoder(networks: tuple[Path, ...], features: Features) -> GraphEncoder:
    """All indexes of a process share the text encoders and their cache of embeddings."""
    from sg_retrieval.models.open_vocabulary.graph_encoder import GraphEncoder

    detector, whole_photo = networks
    return GraphEncoder(detector, whole_photo, features.precision)


class Model:
    """The networks load on first use, so a run without new photos never loads them."""

    def __init__(self, pack_file: Path, device: str = "auto", networks: Sequence[str | Path] = ()) -> None:
        """`networks` are directories with the detector and the whole-photo model, used instead of the hub."""
        self.pack_file, self.pack = pack_file, store.load_record(pack_file, Pack)
        self.pack_digest = compute_file_digest(pack_file)
        provenance = json.loads(self.pack.provenance)
        self.revisions: list[str] = provenance["revisions"]
        self._directories = tuple(Path(directory).absolute() for directory in networks)
        trained_with = Features(**provenance["features"], device="auto")
        # The other precisions depend on the hardware that trained the pack, and any of them suits it.
        precision = "float32" if trained_with.precision == "float32" else "auto"
        try:
            overrides = {"device": device, "precision": precision}
            self.features = Features.model_validate(trained_with.model_dump() | overrides)
        except ValidationError:
            raise InputError(f"The device is {device!r}. Choose auto, cpu, cuda, cuda:N or mps.") from None

    @cached_property
    def selection_digest(self) -> bytes:
        """Equal for two packs that store the same boxes and features of a photo. Segments record it."""
        detector = self.pack.potentials.detector
        digest = hashlib.sha256(str(detector.box_count).encode())
        for array in (detector.text_to_box, detector.name_vectors, detector.objectness):
            digest.update(array.astype("<f4").tobytes())
        return digest.hexdigest()[:16].encode()

    def check_networks(self) -> None:
        """Raise InputError unless `networks` of the constructor are the complete networks of the pack."""
        advice = "Pass the two directories that `hf download` wrote: OWL-ViT's, then SigLIP's."
        if len(self._directories) != len(NETWORK_FILES):
            raise InputError(f"networks is {', '.join(map(str, self._directories))}. {advice}")
        for arguments in zip(self._directories, NETWORK_FILES, self.revisions, strict=True):
            try:
                _check_network_directory(*arguments)
            except InputError as error:
                raise InputError(f"{error} {advice}") from None

    @cached_property
    def networks(self) -> tuple[Path, ...]:
        """The networks' directories. Those that are missing or incomplete are downloaded."""
        names = self.features.model, str(self.features.whole_photo_model)
        directories = []
        for position, (name, revision) in enumerate(zip(names, self.revisions, strict=True)):
            recorded = self._directories[position] if self._directories else None
            file_names = list(NETWORK_FILES.values())[position]
            if recorded and all((recorded / file_name).is_file() for file_name in file_names):
                directories.append(recorded)
                continue
            # The hub's cache names a directory by its revision, and clearing that cache needs no warning.
            if recorded and recorded.name != revision and recorded != Path(name).absolute():
                logger.warning(
                    "%s: this network directory is gone or incomplete, so %s is used at revision %s. "
                    "If it has moved, pass its new path to `index --networks`.",
                    *(recorded, name, revision),
                )
            directories.append(hub.download_model(name, revision))
        return tuple(directories)

    def extract_regions(self, photo: Image.Image) -> Regions:
        """Run the networks on `photo`. This method is thread-safe."""
        from sg_retrieval.features.extraction import get_shared_backbone

        return get_shared_backbone(self.networks, self.features).describe(photo, None)

    def encode_graph(self, graph: SceneGraph) -> TextEmbeddings:
        with _encoder_lock:
            return _load_graph_encoder(self.networks, self.features).encode_graphs([graph])

    def encode_phrases(self, phrases: Sequence[str]) -> TextEmbeddings:
        """Return the vectors of `phrases` for boxes, and skip the much slower caption encoder."""
        with _encoder_lock:
            return _load_graph_encoder(self.networks, self.features).encode_graphs([], phrases)

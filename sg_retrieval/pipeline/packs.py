"""The pack that the setting `pack` names, when a run evaluates it."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from sg_retrieval.core import store
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.hashing import compute_file_digest
from sg_retrieval.evaluation.packs import read_training_fingerprints
from sg_retrieval.models.open_vocabulary.pack import Pack
from sg_retrieval.search.model import DEFAULT_PACK

BUILT_IN = "built-in"


def resolve_pack_path(setting: str | None) -> Path:
    if setting in (None, BUILT_IN):
        return DEFAULT_PACK
    if not (path := Path(str(setting))).is_file():
        raise InputError(
            f"{path.absolute()}: pack names no such file. Name a pack.h5, or set pack={BUILT_IN}."
        )
    return path


class GivenPack:
    def __init__(self, setting: str) -> None:
        self.path = resolve_pack_path(setting)
        self.label = "the built-in pack" if setting == BUILT_IN else f"pack {self.path.name}"
        self.digest = compute_file_digest(self.path)
        provenance = json.loads(store.load_record(self.path, Pack).provenance)
        self.revisions: list[str] = provenance["revisions"]
        self.dataset_names: list[str] = [
            provenance.get("dataset", "an unknown dataset"),
            *provenance.get("training_datasets", ()),
        ]
        self.fingerprints = read_training_fingerprints(self.path)
        # Any precision suits a pack, and the one that trained it may not exist on this machine.
        features = {name: value for name, value in provenance["features"].items() if name != "precision"}
        self.settings: dict[str, Any] = {"preset": "modern", "features": features}
        """The settings that the pack requires, whatever the user's are."""


load_given_pack = cache(GivenPack)

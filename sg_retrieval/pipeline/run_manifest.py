"""The stage that lists the files in `work/` behind each photo's scores, for `finished_run.open_run`."""

import json
from pathlib import Path
from typing import Any

from sg_retrieval.core import store
from sg_retrieval.core.hashing import compute_digest
from sg_retrieval.pipeline import stages
from sg_retrieval.pipeline.plan import Plan, Stage

MANIFEST_FILE = "manifest.json"
MANIFEST_VERSION = 1


def _shorten_path(path: str) -> str:
    """Return `path` relative to the working directory if it is inside, so that the directory can be moved."""
    return path.removeprefix(f"{Path.cwd()}/")


def _list_photos(plan: Plan) -> list[dict[str, Any]]:
    splits = plan.dataset.splits
    photos = [plan.dataset.photos[number] for number in splits.gallery]
    return [
        {
            "path": _shorten_path(photo.path),
            "content_hash": photo.content_hash,
            "fold": fold,
            "regions": stages.list_region_paths(plan, fold, [photo])[0],
        }
        for photo, fold in zip(photos, splits.gallery_folds.tolist(), strict=True)
    ]


def build_manifest(plan: Plan) -> dict[str, Any]:
    manifest: dict[str, Any] = {"format_version": MANIFEST_VERSION, "folds": []}
    if not (model_stages := stages.get_family(plan).upstream):
        return manifest
    manifest |= {
        "potentials": plan.settings.potentials,
        "inference": plan.settings.inference.model_dump(),
        "annotations": plan[stages.annotations].get_path(),
        "queries": plan[stages.queries].get_path(),
        "folds": [
            {stage.name: plan[stage].get_path(fold=fold) for stage in model_stages}
            for fold in plan.dataset.folds
        ],
        "photos": _list_photos(plan),
    }
    if stages.query_embeddings in model_stages:
        indices = range(len(plan.features.model_names))
        manifest["networks"] = [plan[stages.models].get_path(model=index) for index in indices]
        manifest["features"] = plan.features.model_dump(exclude={"device"})
    return manifest


def write_manifest(manifest: dict[str, Any], output: str) -> None:
    store.write_text(output, json.dumps(manifest, indent=1) + "\n")


manifest = Stage(
    "manifest",
    write_manifest,
    {"output": MANIFEST_FILE},
    upstream=[stages.scores],
    get_key_values=lambda plan: compute_digest(build_manifest(plan)),
)

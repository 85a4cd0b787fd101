"""The stages that write Table 1 and the dataset report, and the labels and job logs of its rows."""

from pathlib import Path

from sg_retrieval.core.hashing import compute_digest
from sg_retrieval.datasets.formats import scene_graphs
from sg_retrieval.datasets.splits import TEST, TRAIN, VALIDATION
from sg_retrieval.evaluation.table1 import write_dataset_report, write_table1
from sg_retrieval.pipeline import run_manifest, stages
from sg_retrieval.pipeline.dataset import format_dataset_name
from sg_retrieval.pipeline.plan import Plan, Stage
from sg_retrieval.pipeline.results import Result, get_run_name

GIVEN_SCORES_NOTE = "These scores were computed elsewhere, so their training photos were not checked."
UNCHECKED_PACK_NOTE = "This pack does not record its training photos, so the gallery may contain some."


def list_protocols(plan: Plan) -> list[list[str]]:
    """Return the rank files of Table 1's three rows: small gallery, full gallery, and repeated samples."""
    return [
        [plan[stages.small_gallery].get_path()],
        [plan[stages.ranks].get_path()],
        stages.list_repeat_paths(plan),
    ]


def has_published_results(plan: Plan) -> bool:
    return plan.dataset.metadata.format == scene_graphs.FORMAT.name


def _describe_method(plan: Plan) -> tuple[str, int | str, str]:
    """Return the method's name, its number of training photos ("" if unknown), and a caveat."""
    settings, dataset = plan.settings, plan.dataset.metadata
    if settings.scores:
        return f"scores of {Path(settings.scores).name}", "", GIVEN_SCORES_NOTE
    if untrained_label := stages.get_family(plan).untrained_label:
        return untrained_label, 0, ""
    note = dataset.detector_note if stages.uses_detector(plan) else ""
    if pack := plan.pack:
        name = f"{pack.label} (trained on {', '.join(pack.dataset_names)})"
        return (
            name,
            len(pack.fingerprints) or "",
            note if pack.fingerprints else f"{UNCHECKED_PACK_NOTE} {note}",
        )
    qualifiers = {
        "random weights": settings.features.model == "random",
        f"with {Path(settings.pairwise_potential or '').name}": bool(settings.pairwise_potential),
        "precomputed features": stages.uses_precomputed_features(plan),
        f"trained on {format_dataset_name(dataset.name, dataset.generated)}": bool(settings.test_dataset),
    }
    suffix = ", ".join(text for text, applies in qualifiers.items() if applies)
    photo_count = plan.dataset.training_photo_count + sum(
        len(extra.photos) for extra in plan.training_datasets
    )
    return settings.preset + (suffix and f" ({suffix})"), photo_count, note


def get_row_labels(plan: Plan) -> dict[str, str | int]:
    method, photo_count, note = _describe_method(plan)
    note = f"{plan.dataset.metadata.gallery_note} {note}".strip()
    return {
        "source": "measured",
        "dataset": plan.dataset.metadata.gallery_name,
        "method": method,
        "training_photos": photo_count,
        **({"note": note} if note else {}),
    }


def list_table1_methods(plan: Plan) -> list[tuple[dict[str, str | int], list[list[str]]]]:
    run_name = {"run_name": get_run_name(plan)}
    return [
        (get_row_labels(method) | run_name, list_protocols(method)) for method in stages.list_methods(plan)
    ]


def list_calibrated_paths(plan: Plan, stage: Stage) -> list[str]:
    """Return each fold's output of `stage`, or nothing if the plan's model family has no such stage."""
    folds = plan.dataset.folds if stage in stages.get_family(plan).upstream else ()
    return [plan[stage].get_path(fold=fold) for fold in folds]


table = Stage(
    "table1",
    write_table1,
    {"csv": "table1.csv", "md": "table1.md", "tex": "table1.tex"},
    upstream=lambda plan: [
        method[stage]
        for method in stages.list_methods(plan)
        for stage in (stages.small_gallery, stages.repeats)
    ],
    params={"methods": list_table1_methods, "include_published": has_published_results},
    data_settings=["preset", "potentials", "pack", "scores", "evaluation.repeats", "run_name"],
)
dataset_report = Stage(
    "dataset_report",
    write_dataset_report,
    {"output": "dataset.txt"},
    upstream=lambda plan: [
        stages.annotations,
        *(
            stage
            for stage in (stages.appearance, stages.geometry)
            if stage in stages.get_family(plan).upstream
        ),
    ],
    get_key_values=lambda plan: compute_digest(plan.dataset.metadata.report),
)


def list_table1_sources(plan: Plan) -> list[str]:
    others = (plan[stage].get_path() for stage in (stages.scores, dataset_report, run_manifest.manifest))
    return [*map(plan[table].get_path, table.outputs), *others]


def list_job_logs(plan: Plan) -> list[str]:
    """Return the log of every job behind the plan's rows of Table 1, upstream first.

    Per-photo stages share a directory between datasets, so only this plan's photos are listed.
    """
    dataset = plan.dataset
    photos_by_network = [
        (stages.get_network(plan, fold), photo)
        for fold in dataset.folds
        for photo in dataset.list_photos(fold, TRAIN, VALIDATION, TEST)
    ]
    photos_by_network += [
        (stages.SHARED_NETWORK, photo) for extra in plan.training_datasets for photo in extra.photos
    ]
    paths: list[str] = []
    for keyed in dict.fromkeys([*plan[stages.small_gallery].lineage, *plan[stages.repeats].lineage]):
        if "{photo}" in keyed.stage.log_name:
            paths += (
                keyed.get_log_path(network=network, photo=photo.content_hash, boxes=photo.box_digest)
                for network, photo in photos_by_network
            )
        else:
            paths += map(str, sorted(Path("logs", keyed.stage.name, keyed.key).glob("*.log")))
    return [path for path in dict.fromkeys(paths) if Path(path).exists()]


RESULT = Result(
    "table1",
    [*table.outputs.values(), "scores.h5", "dataset.txt", run_manifest.MANIFEST_FILE],
    list_table1_sources,
)

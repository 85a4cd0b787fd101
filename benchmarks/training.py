"""Time features, SVMs and calibration on one core, against direct implementations of the study's method.

Requires a completed run of the `classic` preset. Mixtures have no baseline, because scikit-learn fits them.
"""

import argparse
from contextlib import chdir
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torchvision
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.svm import LinearSVC

from benchmarks.measure import print_comparison, print_measurement, time_calls
from sg_retrieval.commands.run import WORKFLOW
from sg_retrieval.core import store
from sg_retrieval.core.boxes import to_corners
from sg_retrieval.core.photos import open_photo
from sg_retrieval.features.extraction import get_shared_backbone
from sg_retrieval.features.hub import download_model
from sg_retrieval.models.closed_vocabulary.platt import ValidationScores, fit_calibrators, sample_negatives
from sg_retrieval.models.closed_vocabulary.potentials import OBJECT
from sg_retrieval.models.closed_vocabulary.svm import compute_margins, fit_svm
from sg_retrieval.models.closed_vocabulary.windows import LabeledWindows, read_windows
from sg_retrieval.pipeline import stages
from sg_retrieval.pipeline.dataset import Photo
from sg_retrieval.pipeline.jobs import limit_library_threads
from sg_retrieval.pipeline.plan import Plan, Run

MIN_POSITIVES = 20
"""Validation positives required for a stable estimate of a label's average precision."""


def read_fold_windows(plan: Plan, split: str, label: str) -> LabeledWindows:
    return read_windows(plan[stages.windows].get_path(fold=0), split, label)


def time_features(plan: Plan) -> None:
    """The baseline is R-CNN's per-crop AlexNet. Random weights do not affect its run time."""
    backbone = get_shared_backbone((download_model(plan.features.model),), plan.features)
    alexnet = torchvision.models.alexnet().eval()

    def load_proposals(photo: Photo) -> np.ndarray:
        return store.read_hdf5(plan[stages.proposals].get_path(photo=photo.content_hash), "proposals")[
            "boxes"
        ]

    @torch.inference_mode()
    def extract_baseline_features(photo: Photo) -> None:
        pixels = open_photo(photo.path)
        corners = (to_corners(load_proposals(photo)) * np.tile(pixels.size, 2)).tolist()
        crops = [
            torchvision.transforms.functional.to_tensor(pixels.crop(box).resize((227, 227)))
            for box in corners
        ]
        for batch in torch.stack(crops).split(128):
            alexnet(batch)

    photos = plan.dataset.photos
    durations = time_calls(
        lambda photo: backbone.describe(open_photo(photo.path, backbone.min_side), load_proposals(photo)),
        photos[:9],
    )
    print_comparison(
        "Features of a photo's boxes",
        durations[1:].mean(),
        time_calls(extract_baseline_features, photos[1:2])[0],
    )


def time_label(plan: Plan, label: str) -> None:
    train, validation = (read_fold_windows(plan, split, label) for split in ("train", "validation"))
    train_targets, validation_targets = (
        np.isin(np.arange(len(split.on_object)), split.positives) for split in (train, validation)
    )
    settings, fitted = plan.settings.appearance, []

    def fit_label(rng: np.random.Generator) -> None:
        rows = train.map_features, train.positives, train.get_negatives(objects_only=False)
        fitted.append(fit_svm(*rows, settings, rng))

    elapsed_seconds = time_calls(fit_label, map(np.random.default_rng, (0, 0)))[1]
    baseline = LinearSVC(C=settings.cost, class_weight="balanced" if settings.balanced else None)
    values, scales = train.map_features()
    (baseline_seconds,) = time_calls(partial(baseline.fit, y=train_targets), [values * scales[:, None]])
    print_comparison(f"SVM of {label}, {len(train_targets):,} windows", elapsed_seconds, baseline_seconds)

    all_rows = np.arange(len(validation_targets))
    scores = [
        compute_margins(validation.map_features, all_rows, np.float32(weights))
        for weights in (fitted[1], np.append(baseline.coef_, baseline.intercept_))
    ]
    precisions = (average_precision_score(validation_targets, subset) for subset in scores)
    print_measurement(
        "  its average precision on validation windows", "{:.1%}; baseline {:.1%}".format(*precisions)
    )


def time_calibration(plan: Plan) -> None:
    examples = []
    for name, label in stages.map_label_files(plan.dataset).items():
        windows, weights = (
            read_fold_windows(plan, "validation", label),
            store.read_hdf5(plan[stages.svms].get_path(label=name), "svm")["weights"][0],
        )
        if len(windows.positives):
            rows = windows.positives, sample_negatives(windows.get_negatives(objects_only=True), 0)
            examples.append(
                ValidationScores(*(compute_margins(windows.map_features, subset, weights) for subset in rows))
            )

    def fit_baseline(label: ValidationScores) -> None:
        targets = np.repeat([1, 0], list(map(len, label)))
        LogisticRegression(class_weight={0: 3 * len(label.positives) / len(label.negatives)}).fit(
            np.concatenate(label)[:, None], targets
        )

    (elapsed_seconds,) = time_calls(
        lambda labels: fit_calibrators(labels, 3, plan.settings.calibration.shrinkage), [examples]
    )
    print_comparison(
        f"Platt scaling of {len(examples)} labels", elapsed_seconds, time_calls(fit_baseline, examples).sum()
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    parser.add_argument("--directory", type=Path, default=Path(), help="where the workflow ran")
    parser.add_argument("--dataset", required=True, help="as it was given to the workflow")
    parser.add_argument("--labels", type=int, default=4, help="number of randomly chosen object names to fit")
    arguments = parser.parse_args()
    limit_library_threads()
    with chdir(arguments.directory):
        plan = Run(WORKFLOW / "config", {"dataset": arguments.dataset}).plan
        time_features(plan)
        labels = (
            OBJECT + name
            for name in np.random.default_rng(0).permutation(plan.dataset.metadata.vocabulary.objects)
        )
        supported_labels = (
            label
            for label in labels
            if len(read_fold_windows(plan, "validation", label).positives) >= MIN_POSITIVES
        )
        for label in islice(supported_labels, arguments.labels):
            time_label(plan, label)
        time_calibration(plan)


if __name__ == "__main__":
    main()

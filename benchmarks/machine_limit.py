"""Compare the FLOP/s of the `classic` preset's backbone on one core with that of a large matrix product."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measure import print_measurement, time_calls
from sg_retrieval.commands.run import WORKFLOW
from sg_retrieval.config.load import load_settings
from sg_retrieval.core.photos import open_photo
from sg_retrieval.datasets.load import load_dataset
from sg_retrieval.features import hub
from sg_retrieval.features.extraction import get_shared_backbone
from sg_retrieval.features.proposals.gop import compute_proposals
from sg_retrieval.pipeline.jobs import limit_library_threads

MATRIX_SIZE = 2048


def measure_throughput(call: Callable[[], object]) -> tuple[float, float]:
    """Return the GFLOP of the matrix products and convolutions in `call`, and its GFLOP/s."""
    call()
    with FlopCounterMode(display=False) as counter:
        call()
    gigaflop_count = counter.get_total_flops() / 1e9
    return gigaflop_count, gigaflop_count / np.median(time_calls(lambda _: call(), range(5)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.machine_limit", description=__doc__)
    parser.add_argument("--dataset", required=True)
    with tempfile.TemporaryDirectory() as work_directory:
        photo = open_photo(load_dataset(parser.parse_args().dataset, Path(work_directory)).photos[0].path)
    limit_library_threads()
    torch.set_num_threads(1)
    settings = load_settings(
        WORKFLOW / "config", {"preset": "classic", "features": {"device": "cpu", "precision": "float32"}}
    )
    matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE)
    _, peak = measure_throughput(lambda: matrix @ matrix)
    print_measurement("Matrix product in float32", f"{peak:.0f} GFLOP/s")

    backbone = get_shared_backbone((hub.download_model(settings.features.model),), settings.features)
    boxes = compute_proposals(photo, settings.proposals)
    gigaflop_count, throughput = measure_throughput(lambda: backbone.describe(photo, boxes))
    print_measurement(
        "Features of one photo",
        f"{gigaflop_count:.0f} GFLOP at {throughput:.0f} GFLOP/s, {throughput / peak:.0%} of the peak",
    )


if __name__ == "__main__":
    main()

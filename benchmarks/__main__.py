"""Run the benchmarks that need only a dataset. With 1,000 photos and 2 cores it takes two to three hours."""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.measure import measure_command, print_measurement


def run_module(name: str, **options: object) -> None:
    arguments = [f"--{option}={value}" for option, value in options.items()]
    print(f"\n# python -m benchmarks.{name}", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments], check=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--dataset", type=Path, required=True, help="a directory of about 1,000 annotated photos"
    )
    parser.add_argument("--directory", type=Path, required=True, help="a new directory with 20 GB free")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="each needs the first")
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](arguments.dataset.absolute(), arguments.directory.absolute())


def measure_workflow(dataset: Path, directory: Path) -> None:
    for name in ("demo", "large"):
        run_module("workflow", directory=directory / name, dataset=name)
    for preset in ("classic", "modern"):
        run_module("workflow", directory=directory / preset, dataset=dataset, preset=preset)


def measure_stages(dataset: Path, directory: Path) -> None:
    for source in ("demo", dataset, directory / "large/generated"):
        check = [sys.executable, "-m", "sg_retrieval", "check", source, f"--work={directory / 'check'}"]
        print_measurement(f"sg-retrieval check {Path(source).name}", measure_command(check))
    run_module("machine_limit", dataset=dataset)
    run_module("proposals", dataset=dataset)
    run_module("networks", dataset=dataset)
    run_module("training", directory=directory / "classic", dataset=dataset)


def measure_inference(dataset: Path, directory: Path) -> None:
    for preset in ("classic", "modern"):
        run_module("inference", directory=directory / preset, dataset=dataset, preset=preset)


def measure_search(dataset: Path, directory: Path) -> None:
    index = [
        sys.executable,
        "-m",
        "sg_retrieval",
        "run",
        "--cores=all",
        f"--directory={directory / 'modern'}",
    ]
    settings = [f"dataset={dataset}", f"photos={dataset}", "preset=modern"]
    print_measurement(
        "results/index, from stored features",
        measure_command([*index, "results/index", "--config", *settings]),
    )
    run_module("search_speed", index=directory / "modern/results/index")


def measure_scale(dataset: Path, directory: Path) -> None:
    run_module("planning", directory=directory)
    run_module("dataset_planning")


PARTS = {
    "workflow": measure_workflow,
    "stages": measure_stages,
    "inference": measure_inference,
    "search": measure_search,
    "scale": measure_scale,
}

if __name__ == "__main__":
    main()

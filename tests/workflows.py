"""Running the workflow through its command line."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import h5py
import pandas as pd

from sg_retrieval.config.load import merge_settings

ROOT = Path(__file__).parents[1]
FAST_SETTINGS = {
    "features": {"model": "timm/resnet18.a1_in1k", "photo_size": 160, "precision": "float32"},
    "proposals": {"superpixels": 300, "seeds": 30, "max_boxes": 60},
    "evaluation": {
        "folds": 3,
        "repeats": 2,
        "queries_per_repeat": 20,
        "small_gallery": 30,
        "solver_queries": 5,
    },
}


@dataclass
class Workflow:
    """A working directory with its dataset in `data`."""

    directory: Path
    config: dict = field(default_factory=lambda: FAST_SETTINGS)
    root: Path = ROOT
    launcher: tuple = ("-m", "snakemake")

    def build_command(self, *arguments, cores=2, **overrides):
        config = merge_settings({"dataset": "data", **self.config}, overrides)
        pairs = [
            f"{name}={value if isinstance(value, str) else json.dumps(value)}"
            for name, value in config.items()
        ]
        command = [sys.executable, *self.launcher, "--cores", str(cores), "--directory", self.directory]
        return [*command, *(arguments or ["results/table1.csv"]), "--config", *pairs]

    def start_process(self, *arguments, **options):
        return subprocess.Popen(
            self.build_command(*arguments, **options),
            cwd=self.root,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def run_process(self, *arguments, **options):
        with self.start_process(*arguments, **options) as process:
            output, _ = process.communicate()
        return subprocess.CompletedProcess(process.args, process.returncode, output)

    def run(self, *arguments, **options):
        """Require success, and return the job count of each rule."""
        process = self.run_process(*arguments, **options)
        assert process.returncode == 0, process.stdout[-4000:]
        rows = re.findall(r"^(\w+) +(\d+)$", process.stdout, re.MULTILINE)
        return {rule: int(count) for rule, count in rows if rule != "total"}

    def get_error(self, *arguments, **options):
        """Require a failure without a traceback, and return the output."""
        process = self.run_process(*arguments, **options)
        assert process.returncode != 0, process.stdout[-4000:]
        assert "Traceback" not in process.stdout, process.stdout[-4000:]
        return process.stdout

    def plan_jobs(self, *targets, **overrides):
        return self.run(*(targets or ["results/table1.csv"]), "--dry-run", **overrides)

    def read_table(self, name="table1"):
        return pd.read_csv(self.directory / "results" / f"{name}.csv")

    def read_scores(self):
        with h5py.File(self.directory / "results/scores.h5") as file:
            return file["scores"][()]

    def read_record(self):
        return json.loads((self.directory / "results/run.json").read_bytes())["results"]

    def read_results(self):
        """Return the content and modification time of every file under `results/`."""
        paths = filter(Path.is_file, self.directory.glob("results/**/*"))
        return {
            path.relative_to(self.directory): (path.read_bytes(), path.stat().st_mtime_ns) for path in paths
        }

    def read_job_costs(self, stage):
        return [json.loads(path.read_bytes()) for path in self.directory.glob(f"logs/{stage}/**/*.log")]

    def read_annotations(self):
        return list(map(json.loads, (self.directory / "data/annotations.jsonl").read_text().splitlines()))

    def edit_annotations(self, edit_records):
        edit_records(records := self.read_annotations())
        lines = (json.dumps(record) + "\n" for record in records)
        (self.directory / "data/annotations.jsonl").write_text("".join(lines))


def copy_checkout(directory, monkeypatch):
    """Return an editable copy of the source, which the workflow's processes then import."""
    for name in ("config", "envs", "profiles", "workflow", "sg_retrieval"):
        shutil.copytree(ROOT / name, directory / name)
    shutil.copy(ROOT / "Snakefile", directory)
    monkeypatch.setenv("PYTHONPATH", str(directory))
    return directory


def replace_text(path, old, new):
    text = path.read_text()
    assert old in text, f"{path} does not contain {old!r}"
    path.write_text(text.replace(old, new, 1))


def write_executable(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)

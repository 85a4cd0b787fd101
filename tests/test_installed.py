"""The package in a clean environment outside the checkout, running the commands that the docs show."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import urllib.request

import pandas as pd
import pytest
from uv import find_uv_bin

from sg_retrieval.datasets.demo import write_demo
from tests.workflows import FAST_SETTINGS, ROOT


def run_uv(*arguments):
    subprocess.run([find_uv_bin(), "--system-certs", "--quiet", *arguments], check=True)


@pytest.fixture(scope="module", params=["wheel", pytest.param("git", marks=pytest.mark.system)])
def home(request, tmp_path_factory):
    """A user's home directory, with the package in `env`."""
    directory = tmp_path_factory.mktemp(request.param)
    source = f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        run_uv("build", "--wheel", "--out-dir", directory, ROOT)
        (source,) = directory.glob("*.whl")
    run_uv("venv", "--python", sys.executable, directory / "env")
    run_uv("pip", "install", "--python", directory / "env", f"sg-retrieval[cluster] @ {source}")
    write_demo(directory / "my_dataset", photos=10, train_photos=30)
    write_demo(directory / "two", photos=2)
    shutil.move(directory / "two/photos", directory / "Pictures")
    return directory


def start_command(home, command, **streams):
    removed_variables = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV")
    environment = {name: value for name, value in os.environ.items() if name not in removed_variables}
    # The documented commands use the default index, which must not be the developer's own.
    environment["XDG_DATA_HOME"] = str(home / "data")
    name, *arguments = (word.replace("~/", f"{home}/") for word in shlex.split(command))
    program = home / "env/bin" / name
    return subprocess.Popen([program, *arguments], cwd=home, env=environment, text=True, **streams)


def run_command(home, command):
    with start_command(home, command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        output, messages = process.communicate()
    assert process.returncode == 0, f"{command}\n{output[-2000:]}\n{messages[-2000:]}"
    return output


def list_documented_commands(*prefixes):
    """Return each distinct command in the README and the docs that starts with one of `prefixes`."""
    text = "\n".join(path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])
    lines = (line.strip().removeprefix("./with-env ").split("  #")[0] for line in text.splitlines())
    commands = list(dict.fromkeys(line.strip() for line in lines if line.startswith(prefixes)))
    assert commands
    return commands


def test_workflow_writes_table1(home):
    (home / "fast.json").write_text(json.dumps(FAST_SETTINGS | {"dataset": "my_dataset"}))
    run_command(home, "sg-retrieval run --cores 2 results/table1.csv --configfile fast.json")
    assert pd.read_csv(home / "results/table1.csv")["recall_at_5"][0] > 70


def test_documented_workflow_commands_pass_dry_run(home):
    shutil.copytree(ROOT / "examples", home / "examples", dirs_exist_ok=True)
    for command in list_documented_commands("snakemake ", "sg-retrieval run "):
        command = re.sub("^snakemake", "sg-retrieval run", command).replace(" run ", " run --dry-run ", 1)
        assert "total" in run_command(home, re.sub("FOLDER|DIRECTORY", str(home / "my_dataset"), command))


def test_documented_commands_succeed(home):
    outputs = {
        command.split()[1]: run_command(home, command)
        for command in list_documented_commands(
            *(f"sg-retrieval {name} " for name in ("check", "index", "search"))
        )
    }
    assert "train" in outputs["check"]
    assert outputs["search"].count("Pictures/scene_") == 2
    (serve,) = list_documented_commands("sg-retrieval serve")
    with start_command(home, f"{serve} --port 0", stderr=subprocess.PIPE) as server:
        try:
            address = next(match[0] for line in server.stderr if (match := re.search(r"http://\S+", line)))
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            address, _, token_query = address.partition("?")
            assert json.load(opener.open(f"{address}api/index?{token_query}"))["photos"] == 2
            assert b"function" in opener.open(f"{address}scripts/main.js").read()
        finally:
            server.terminate()


def test_shell_completion_lists_commands(home, monkeypatch):
    monkeypatch.setenv("_SG_RETRIEVAL_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "sg-retrieval se")
    monkeypatch.setenv("COMP_CWORD", "1")
    assert run_command(home, "sg-retrieval").split() == ["search", "serve"]

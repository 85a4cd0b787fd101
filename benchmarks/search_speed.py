"""Time searches of an index, from a cold start and in a running process."""

import argparse
import compileall
import http.client
import json
import sys
import threading
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn

import sg_retrieval
from benchmarks.measure import (
    Cost,
    measure_command,
    print_durations,
    print_measurement,
    time_calls,
)
from sg_retrieval import Index
from sg_retrieval.web.app import create_app
from sg_retrieval.web.serve import open_listener

SENTENCES = (
    "man on a white boat",
    "a dog on a sofa",
    "a woman holding a tennis racket",
    "small red car beside a tall tree",
    "two men riding horses",
    "a cat in front of a laptop",
    "a pizza on a white plate",
    "a boy wearing a blue helmet",
    "a yellow bus on a street",
    "a person under an umbrella",
    "a clock on a brick tower",
    "a man next to another man",
    "a lamp to the left of a bed",
    "an elephant standing in water",
    "a girl flying a kite on a beach",
    "a cup on a wooden table next to a keyboard",
    "a skier in a red jacket",
    "a train under a bridge",
    "a giraffe behind a fence",
    "a teddy bear on a chair",
)
SOLVER_SENTENCE = "a man on a white boat at sunset"


def time_http(index: Index, label: str) -> None:
    with open_listener("127.0.0.1", 0) as listener:
        server = uvicorn.Server(
            uvicorn.Config(create_app(index, ("127.0.0.1",), token=""), log_level="warning")
        )
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        connection = http.client.HTTPConnection(*listener.getsockname())

        def send_request(*parts: Any) -> bytes:
            connection.request(*parts)
            if (response := connection.getresponse()).status != 200:
                raise RuntimeError(response.read())
            return response.read()

        def post_search(sentence: str) -> bytes:
            body = json.dumps({"query": sentence}).encode()
            return send_request("POST", "/api/search", body, {"Content-Type": "application/json"})

        try:
            first = json.loads(post_search(SENTENCES[0]))["results"]
            print_durations(f"{label}, HTTP, text seen before", time_calls(post_search, SENTENCES))
            urls = [
                f"/api/photos/{match['key']}?side=480" for match in first if Path(match["photo"]).exists()
            ]
            if urls:
                print_durations(f"{label}, HTTP, a thumbnail", time_calls(partial(send_request, "GET"), urls))
        finally:
            server.should_exit = True
            thread.join()


def time_searches(directory: Path) -> None:
    index = Index(directory)
    label = f"{len(index):,} photos"
    index.load_models()
    print_durations(f"{label}, Python, new text", time_calls(index.search, SENTENCES))
    print_durations(f"{label}, Python, text seen before", time_calls(index.search, SENTENCES))
    time_http(index, label)
    if sys.platform == "linux":
        print_measurement(f"{label}, memory", _format_memory())
    size = sum(path.stat().st_size for path in directory.rglob("*"))
    print_measurement("Size, a photo, with the pack", f"{size / len(index) / 1000:.1f} KB")


def _time_python(*arguments: str) -> Cost:
    """Return the median of five runs."""
    return sorted(measure_command([sys.executable, *arguments]) for _ in range(5))[2]


def time_commands(directory: Path) -> None:
    commands = {
        "--help": ["--help"],
        "parse": ["parse", SENTENCES[0]],
        "search, short query": ["search", SENTENCES[0], f"--index={directory}"],
        "search, sentence that needs the solver": ["search", SOLVER_SENTENCE, f"--index={directory}"],
    }
    for label, arguments in commands.items():
        print_measurement(f"sg-retrieval {label}", _time_python("-m", "sg_retrieval", *arguments))
    print_measurement("import torch", _time_python("-c", "import torch"))


def _format_memory() -> str:
    """Pages of mapped files belong to the page cache, so they are reported separately."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    anonymous, mapped = (int(fields[name].split()[0]) * 1024 / 1e9 for name in ("RssAnon", "RssFile"))
    return f"{anonymous:.1f} GB, and {mapped:.1f} GB of mapped files"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.search_speed", description=__doc__)
    parser.add_argument("--index", type=Path, required=True, help="an index of about 1,000 photos")
    directory = parser.parse_args().index
    # An installed package has compiled modules.
    compileall.compile_dir(Path(sg_retrieval.__file__).parent, quiet=1)
    time_commands(directory)
    time_searches(directory)


if __name__ == "__main__":
    main()

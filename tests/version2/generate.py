"""Write data/index from the index in tests/version1/data/built_in, which it updates to format version 2.

Run it in this directory, with a checkout of commit 479bb72 on PYTHONPATH.
"""

import json
import shutil
from pathlib import Path

from sg_retrieval.search.builder import update_index


def main():
    source, directory = Path("../version1/data/built_in"), Path("data/index")
    shutil.copytree(source / "index", directory)
    original = json.loads((directory / "catalogue.json").read_text())
    update_index(source / "photos", directory)
    paths = {name: original[name] for name in ("photo_folder", "networks")}
    (directory / "catalogue.json").write_text(
        json.dumps(json.loads((directory / "catalogue.json").read_text()) | paths)
    )
    # The manifest identifies the built-in pack by its digest.
    for name in ("pack.h5", "hashes.json", "lock"):
        (directory / name).unlink(missing_ok=True)


if __name__ == "__main__":
    main()

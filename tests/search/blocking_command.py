"""The command line with the fake model, which blocks on standard input before its sixth photo."""

import sys

from sg_retrieval.commands.cli import main
from sg_retrieval.search.model import Model
from tests.search.fake_model import install_fake_model

DESCRIBED_BEFORE_BLOCKING = 5

if __name__ == "__main__":
    described_photos = install_fake_model()
    extract_regions = Model.extract_regions

    def block_and_extract(model, photo):
        if len(described_photos) == DESCRIBED_BEFORE_BLOCKING:
            sys.stdin.readline()
        return extract_regions(model, photo)

    Model.extract_regions = block_and_extract
    main()

import sys

import pytest

from sg_retrieval.commands.cli import main
from tests.search.fake_model import install_fake_model


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run the command line, and return its exit status or message, its stdout and its stderr."""
    monkeypatch.chdir(tmp_path)
    install_fake_model(monkeypatch.setattr)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["sg-retrieval", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command

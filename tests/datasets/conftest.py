import pytest


@pytest.fixture
def directory(tmp_path):
    """The directory of the dataset under test."""
    return tmp_path / "my data"

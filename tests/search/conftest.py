import pytest

from sg_retrieval import Index
from tests.search.fake_model import draw_album, install_fake_model, write_pack


@pytest.fixture
def described_photos(monkeypatch):
    return install_fake_model(monkeypatch.setattr)


@pytest.fixture
def pack(tmp_path, described_photos):
    return write_pack(tmp_path / "model")


@pytest.fixture
def photos(tmp_path):
    return draw_album(tmp_path / "photos")


@pytest.fixture
def index(tmp_path, photos, pack):
    return Index.build(photos, tmp_path / "index", pack)

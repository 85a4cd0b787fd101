"""An album for the fake model, and a server for its real `Index`."""

import threading
from contextlib import contextmanager

from PIL import ExifTags, Image

from sg_retrieval.web.app import create_app
from sg_retrieval.web.schemas import encode_photo_key
from sg_retrieval.web.serve import Server, open_listener
from tests.search.fake_model import CELL_SIZE, GRID_SIZE, draw_photo

TOKEN = "test-token"
PHOTO_SIZE = GRID_SIZE * CELL_SIZE[0], GRID_SIZE * CELL_SIZE[1]
MARKUP_NAME = "<img src=x onerror=alert(1)> & #1?.png"
PHOTO_COUNT = 60
"""Distinct photos. The album has one more file, a copy."""


def get_cell_box(column, row):
    return [column * CELL_SIZE[0], row * CELL_SIZE[1], *CELL_SIZE]


def get_photo_url(photo_id):
    return f"/api/photos/{encode_photo_key(photo_id)}"


def set_orientation(path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    with Image.open(path) as image:
        image.copy().save(path, exif=exif)


def draw_web_album(directory):
    draw_photo(directory / "dog on sofa.png", taken="2020:05:01 12:00:00", dog=[(1, 1)], sofa=[(1, 2)])
    draw_photo(directory / "trip/sofa on dog.png", taken="2023:08:15 12:00:00", sofa=[(2, 0)], dog=[(2, 1)])
    draw_photo(directory / "trip/dog.png", taken="2021:01:10 12:00:00", dog=[(3, 2)])
    for name in ("two cats.png", "two cats copy.png"):
        draw_photo(directory / name, cat=[(0, 0), (3, 3)])
    draw_photo(directory / MARKUP_NAME, cat=[(2, 2)], sofa=[(2, 3)])
    for shade in range(PHOTO_COUNT - 5):
        draw_photo(directory / f"empty/{shade:02}.png", shade=shade)
    return directory


@contextmanager
def run_server(index, **options):
    """Serve `index` on a free loopback port, and yield the base URL."""
    server = Server(create_app(index, token=TOKEN, **options))
    with open_listener("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            thread.join()

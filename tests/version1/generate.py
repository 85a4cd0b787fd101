"""Write the files in data/ with the release that stored format version 1.

Run it in an empty directory, with a checkout of commit 7593579 on PYTHONPATH. It uses that commit's modules.
"""

import json
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageDraw

from sg_retrieval import Index, store
from tests.search import toy

TOP, BOTTOM, LEFT, RIGHT = (75, 15), (75, 130), (15, 75), (130, 75)
BALL_SIZE = 90


def draw_balls(path, capture_time=None, **corners):
    photo, exif = Image.new("RGB", (240, 240), "white"), Image.Exif()
    for color, (x, y) in corners.items():
        ImageDraw.Draw(photo).ellipse((x, y, x + BALL_SIZE, y + BALL_SIZE), color)
    if capture_time:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = capture_time
    path.parent.mkdir(parents=True, exist_ok=True)
    photo.save(path, exif=exif)


def write_index(directory, pack, queries):
    """Index `directory`/photos, and record the results of `queries` without this computer's paths."""
    index = Index.build(directory / "photos", directory / "index", pack)
    results = {query: index.search(query).to_dict()["results"] for query in queries}
    for match in (match for matches in results.values() for match in matches):
        del match["photo"]
    (directory / "searches.json").write_text(json.dumps(results))
    manifest = json.loads((directory / "index/catalogue.json").read_text())
    manifest["photo_folder"] = "/photos"
    manifest["networks"] = [f"/cache/{'/'.join(Path(path).parts[-3:])}" for path in manifest["networks"]]
    (directory / "index/catalogue.json").write_text(json.dumps(manifest))
    for name in ("hashes.json", "lock"):
        (directory / "index" / name).unlink(missing_ok=True)


def main():
    real, fake = Path("built_in"), Path("fake")
    draw_balls(real / "photos/red above.jpg", "2021:06:05 14:30:00", red=TOP, blue=BOTTOM)
    draw_balls(real / "photos/trip/blue above.jpg", "2019:12:31 23:59:59", blue=TOP, red=BOTTOM)
    draw_balls(real / "photos/green and yellow.png", green=LEFT, yellow=RIGHT)
    write_index(real, None, ["a red ball above a blue ball", "a blue ball above a red ball", "a green ball"])
    # This copy of the built-in pack takes 4 MB. The manifest identifies it by its digest.
    (real / "index/pack.h5").unlink()

    toy.install()
    toy.draw_album(fake / "photos")
    write_index(fake, toy.write_pack(Path()), ["dog on a sofa", "sofa on a dog", "two cats and a dog"])
    Path("pack.h5").unlink()
    store.write(
        "scores.h5",
        "scores",
        scores=np.arange(6, dtype=np.float32).reshape(2, 3),
        query_ids=("a.jpg", "é.jpg"),
        photo_ids=("a.jpg", "é.jpg", "trip/c.jpg"),
    )


if __name__ == "__main__":
    main()

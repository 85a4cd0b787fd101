"""The Visual Relationship Dataset (Lu et al., 2016), which lists objects only within relationships."""

from collections.abc import Iterator

from sg_retrieval.core.boxes import Boxes
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.core.json_input import Field, parse_json, read_text, stream_json_object
from sg_retrieval.datasets.directory import DatasetDirectory
from sg_retrieval.datasets.formats import base
from sg_retrieval.datasets.records import Diagnostics, Split

FILE_NAMES: dict[Split, str] = {"train": "annotations_train.json", "test": "annotations_test.json"}
BOX_ORDER = "ymin, ymax, xmin, xmax"

PREDICATE_REPLACEMENTS = {
    "attach to": "attached to",
    "carry": "carrying",
    "contain": "contains",
    "cover": "covering",
    "drive on": "driving on",
    "drive": "driving",
    "eat": "eating",
    "face": "facing",
    "feed": "feeding",
    "fly": "flying",
    "follow": "following",
    "hit": "hitting",
    "hold": "holding",
    "in the front of": "in front of",
    "kick": "kicking",
    "lean on": "leaning on",
    "look": "looking at",
    "on the left of": "left of",
    "on the right of": "right of",
    "on the top of": "on top of",
    "outside of": "outside",
    "park behind": "parked behind",
    "park next": "parked next to",
    "park on": "parked on",
    "play with": "playing with",
    "pull": "pulling",
    "rest on": "resting on",
    "ride": "riding",
    "sit behind": "sitting behind",
    "sit next to": "sitting next to",
    "sit on": "sitting on",
    "sit under": "sitting under",
    "skate on": "skating on",
    "sleep next to": "sleeping next to",
    "sleep on": "sleeping on",
    "stand behind": "standing behind",
    "stand next to": "standing next to",
    "stand on": "standing on",
    "stand under": "standing under",
    "talk": "talking to",
    "touch": "touching",
    "use": "using",
    "walk beside": "walking beside",
    "walk next to": "walking next to",
    "walk past": "walking past",
    "walk to": "walking to",
    "walk": "walking",
    "watch": "watching",
    "wear": "wearing",
}


def read_scenes(directory: DatasetDirectory, diagnostics: Diagnostics) -> Iterator[base.Scene]:
    names = _read_labels(directory, "objects.json")
    normalizer = base.PredicateNormalizer(PREDICATE_REPLACEMENTS, diagnostics)
    predicates = list(map(normalizer.normalize_predicate, _read_labels(directory, "predicates.json")))
    for split, file_name in FILE_NAMES.items():
        if not (path := directory.find_file(file_name)):
            continue
        split_directories = directory.find_photo_directories(f"sg_{split}_images", f"{split}_images")
        directories = split_directories or (*directory.find_photo_directories("images"), path.parent)
        for photo_name, record in stream_json_object(path, "photo"):
            graph, boxes = _read_graph(record, names, predicates)
            yield base.Scene(
                record.location,
                photo_name,
                directories,
                split,
                None,
                graph,
                boxes,
                overlaps_visual_genome=True,
            )


def _read_labels(directory: DatasetDirectory, file_name: str) -> list[str]:
    if not (path := directory.find_file(file_name)):
        raise InputError(
            f"{directory.root}: has no {file_name}, which lists VRD's labels. Put it beside the annotations."
        )
    labels = parse_json(read_text(path, base.MAX_LABEL_FILE_BYTES), str(path))
    return [field.read_required_label() for field in labels.read_items("entry")]


def _read_graph(record: Field, names: list[str], predicates: list[str]) -> tuple[SceneGraph, Boxes]:
    # VRD has no object ids, so a name and a box identify an object.
    indices: dict[tuple[str, base.Box], int] = {}

    def register_object(field: Field) -> int:
        name = names[field.get("category").read_index(len(names), "category")]
        top, bottom, left, right = base.read_box_list(field.get("bbox"), BOX_ORDER)
        return indices.setdefault((name, (left, top, right - left, bottom - top)), len(indices))

    relationships = tuple(
        Relationship(
            register_object(field.get("subject")),
            predicates[field.get("predicate").read_index(len(predicates), "predicate")],
            register_object(field.get("object")),
        )
        for field in record.read_items("relationship")
    )
    objects = tuple(SceneObject(name) for name, _ in indices)
    return SceneGraph(objects, relationships), base.stack_boxes([box for _, box in indices])


FORMAT = base.Format("VRD", tuple(FILE_NAMES.values()), read_scenes, box_order=BOX_ORDER)

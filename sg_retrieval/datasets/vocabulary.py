"""Selection of the labels that get their own model, and mapping of other labels onto them."""

import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import Relationship, SceneGraph, SceneObject
from sg_retrieval.core.graph_json import deduplicate_graph
from sg_retrieval.core.json_input import Field, read_text
from sg_retrieval.datasets.directory import DatasetDirectory
from sg_retrieval.datasets.formats.base import MAX_LABEL_FILE_BYTES, create_graph_reporter, select_subgraph
from sg_retrieval.datasets.records import AnnotatedPhoto, Diagnostics, Vocabulary

REFERENCE_PHOTO_COUNT = 5000
MIN_EXAMPLES = 2

_POSTMODIFIER = re.compile(r" (?:of|in|on|with|for|at) .*| \d+$")
_COPULA = re.compile(r"^(?:is|are) ")

# A "toy car" is not a car, whatever the head noun.
_PRIVATIVE_MODIFIERS = frozenset(
    "artificial cartoon fake imitation lego model no origami plush rocking stuffed teddy toy".split()  # noqa: SIM905
)
# Compounds that are not a kind of their head noun.
_EXOCENTRIC_MODIFIERS = {
    "apple": "pine",
    "ball": "meat",
    "bank": "piggy power river snow",
    "bar": "candy chocolate granola handle",
    "bean": "jelly",
    "bear": "gummy koala",
    "bed": "flower river truck",
    "board": "dash key skate snow surf",
    "boat": "gravy",
    "bow": "rain",
    "bowl": "toilet",
    "brush": "air",
    "cake": "crab fish pan",
    "cap": "hub ice knee white",
    "car": "cable rail subway train",
    "chip": "chocolate computer",
    "cone": "pine",
    "cream": "ice shaving",
    "dog": "chili corn hot prairie",
    "fish": "cray jelly star",
    "flower": "cauli",
    "fly": "butter dragon",
    "glass": "hour looking magnifying",
    "glasses": "drinking wine",
    "horn": "shoe",
    "horse": "carousel clothes hobby pommel saw sea",
    "house": "bird dog doll gingerbread",
    "lion": "mountain sea",
    "man": "gingerbread snow",
    "mouse": "mickey minnie",
    "nut": "dough lug",
    "pig": "guinea",
    "plane": "paper",
    "airplane": "paper",
    "plant": "egg power",
    "plate": "home licence license name number switch",
    "pot": "jack",
    "ring": "onion",
    "shell": "taco",
    "table": "time",
    "tie": "cable railroad twist zip",
    "tree": "family shoe",
    "wave": "micro",
    "wheel": "ferris",
}


def _is_exocentric(modifier: str, head: str) -> bool:
    modifiers = _EXOCENTRIC_MODIFIERS.get(head) or _EXOCENTRIC_MODIFIERS.get(head.removesuffix("s"), "")
    return modifier in _PRIVATIVE_MODIFIERS or modifier in modifiers.split()


def list_name_fallbacks(name: str) -> list[str]:
    """Return the more general forms of `name`, longest first.

    "big pile of wood" gives "big pile" and "pile". "big hot dog" gives "hot dog", but not "dog".
    """
    words = _POSTMODIFIER.sub("", name).split()
    last_start = next(
        (index for index, word in enumerate(words[:-1]) if _is_exocentric(word, words[-1])), len(words) - 1
    )
    return [" ".join(words[start:]) for start in range(last_start + 1)]


def _list_copula_fallbacks(label: str) -> list[str]:
    # Removing any other word could reverse the meaning: "not moving", "in front of".
    return [_COPULA.sub("", label)]


@dataclass(frozen=True, slots=True)
class LabelKind:
    name: str
    file_name: str
    reference_count: int
    """The number of examples that Johnson et al. require in REFERENCE_PHOTO_COUNT photos."""
    iterate_labels: Callable[[SceneGraph], Iterable[str]]
    list_fallbacks: Callable[[str], list[str]]

    def match_label(self, label: str, known_labels: Container[str]) -> str | None:
        """Return `label`, or else its first fallback, if that is in `known_labels`."""
        return next((form for form in (label, *self.list_fallbacks(label)) if form in known_labels), None)


def _iterate_names(graph: SceneGraph) -> Iterator[str]:
    return (scene_object.name for scene_object in graph.objects)


def _iterate_attributes(graph: SceneGraph) -> Iterator[str]:
    return (attribute for scene_object in graph.objects for attribute in scene_object.attributes)


def _iterate_predicates(graph: SceneGraph) -> Iterator[str]:
    return (relationship.predicate for relationship in graph.relationships)


OBJECTS = LabelKind("object name", "vocabulary/objects.txt", 50, _iterate_names, list_name_fallbacks)
ATTRIBUTES = LabelKind(
    "attribute", "vocabulary/attributes.txt", 50, _iterate_attributes, _list_copula_fallbacks
)
PREDICATES = LabelKind(
    "predicate", "vocabulary/relationships.txt", 30, _iterate_predicates, _list_copula_fallbacks
)
KINDS = (OBJECTS, ATTRIBUTES, PREDICATES)


def select_vocabulary(directory: DatasetDirectory, training_graphs: Sequence[SceneGraph]) -> Vocabulary:
    """Read each kind of label from the dataset's label file, or select it by frequency if there is none."""
    return Vocabulary(
        *(
            _read_label_file(path)
            if (path := directory.find_file(kind.file_name))
            else select_frequent_labels(kind, training_graphs)
            for kind in KINDS
        )
    )


def collect_vocabulary(graphs: Sequence[SceneGraph]) -> Vocabulary:
    """Return every label that occurs in `graphs`."""
    return Vocabulary(*(tuple(sorted(_count_labels(kind, graphs))) for kind in KINDS))


def _read_label_file(path: Path) -> tuple[str, ...]:
    lines = enumerate(read_text(path, MAX_LABEL_FILE_BYTES).splitlines(), start=1)
    labels = {Field(line, f"{path}, line {line_number}").read_label() for line_number, line in lines} - {""}
    if not labels:
        raise InputError(
            f"{path}: lists no labels. Write one per line, or delete it to select them by frequency."
        )
    return tuple(sorted(labels))


def _count_labels(kind: LabelKind, graphs: Iterable[SceneGraph]) -> Counter[str]:
    return Counter(label for graph in graphs for label in kind.iterate_labels(graph))


def select_frequent_labels(kind: LabelKind, graphs: Sequence[SceneGraph]) -> tuple[str, ...]:
    min_count = max(MIN_EXAMPLES, round(kind.reference_count * len(graphs) / REFERENCE_PHOTO_COUNT))
    counts: Counter[str] = Counter()
    for label, count in _count_labels(kind, graphs).items():
        counts[_COPULA.sub("", label)] += count  # "is on" needs no model beside "on", however frequent.
    frequent_labels = {label for label, count in counts.items() if count >= min_count}
    # Several rare compounds can make their head noun frequent.
    pooled_counts: Counter[str] = Counter()
    for label, count in counts.items():
        if not kind.match_label(label, frequent_labels):
            pooled_counts[kind.list_fallbacks(label)[-1]] += count
    return tuple(
        sorted(frequent_labels | {label for label, count in pooled_counts.items() if count >= min_count})
    )


def map_photos(
    photos: Sequence[AnnotatedPhoto], vocabulary: Vocabulary, diagnostics: Diagnostics
) -> list[AnnotatedPhoto]:
    """Replace each label that has a fallback in `vocabulary`, with one diagnostic per distinct label."""
    mappings = []
    for kind, known_labels in zip(KINDS, _get_label_sets(vocabulary), strict=True):
        mapping = {}
        for label, count in _count_labels(kind, (photo.graph for photo in photos)).most_common():
            if not (match := kind.match_label(label, known_labels)):
                diagnostics.record_skip(f"{kind.name} outside the vocabulary", f"{label} ({count:,} in all)")
            elif match != label:
                diagnostics.record_repair(
                    f"{kind.name} mapped onto the vocabulary", f"{label} -> {match} ({count:,} in all)"
                )
                mapping[label] = match
        mappings.append(mapping)
    if not any(mappings):
        return list(photos)
    mapped_photos = []
    for photo in photos:
        reporter = create_graph_reporter(str(photo.path), diagnostics)
        mapped_photos.append(
            replace(photo, graph=deduplicate_graph(_rename_labels(photo.graph, *mappings), reporter))
        )
    return mapped_photos


def map_graph(graph: SceneGraph, vocabulary: Vocabulary) -> SceneGraph:
    """Map a query's labels as a dataset's are mapped. Labels with no fallback stay as written."""
    mappings = (
        {label: kind.match_label(label, known_labels) or label for label in kind.iterate_labels(graph)}
        for kind, known_labels in zip(KINDS, _get_label_sets(vocabulary), strict=True)
    )
    return deduplicate_graph(_rename_labels(graph, *mappings), lambda kind, detail: None)


def restrict_graph(graph: SceneGraph, vocabulary: Vocabulary) -> tuple[SceneGraph, list[int]]:
    """Return `graph` without the labels outside `vocabulary`, and the indices of the remaining objects."""
    names, attributes, predicates = _get_label_sets(vocabulary)
    objects = tuple(
        scene_object
        if attributes.issuperset(scene_object.attributes)
        else replace(scene_object, attributes=tuple(filter(attributes.__contains__, scene_object.attributes)))
        for scene_object in graph.objects
    )
    relationships = tuple(edge for edge in graph.relationships if edge.predicate in predicates)
    kept_indices = [index for index, scene_object in enumerate(objects) if scene_object.name in names]
    return select_subgraph(
        replace(graph, objects=objects, relationships=relationships), kept_indices
    ), kept_indices


@lru_cache(maxsize=8)
def _get_label_sets(vocabulary: Vocabulary) -> tuple[frozenset[str], ...]:
    return tuple(map(frozenset, (vocabulary.objects, vocabulary.attributes, vocabulary.predicates)))


def _rename_labels(
    graph: SceneGraph, names: Mapping[str, str], attributes: Mapping[str, str], predicates: Mapping[str, str]
) -> SceneGraph:
    """Unchanged objects and relationships are shared with `graph`, which halves a large dataset's memory."""

    def rename_object(scene_object: SceneObject) -> SceneObject:
        name = names.get(scene_object.name, scene_object.name)
        labels = tuple(attributes.get(label, label) for label in scene_object.attributes)
        is_unchanged = name == scene_object.name and labels == scene_object.attributes
        return scene_object if is_unchanged else replace(scene_object, name=name, attributes=labels)

    relationships = tuple(
        Relationship(edge.subject, predicates[edge.predicate], edge.object)
        if edge.predicate in predicates
        else edge
        for edge in graph.relationships
    )
    return replace(graph, objects=tuple(map(rename_object, graph.objects)), relationships=relationships)

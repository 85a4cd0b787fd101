"""Scene graphs: objects, their attributes, and the relationships between them."""

from dataclasses import dataclass
from typing import Any

MAX_ATTRIBUTES = 64
"""Per object."""
MAX_COUNT = 1_000_000
MAX_CAPTION_LENGTH = 1000
MAX_NEGATED_CAPTIONS = 20
POSITIONS = ("left", "right", "top", "bottom", "center", "foreground", "background")
MAX_RESOLVED_COUNT = 12
"""The most instances of one object that a search counts. It reads a larger count as "at least 12"."""


def normalize_label(label: str) -> str:
    """Return `label` in lower case, with single spaces between words."""
    return " ".join(label.replace("_", " ").lower().split())


def normalize_caption(text: str) -> str:
    """Return `text` with single spaces, and without control characters or lone surrogates."""
    return " ".join("".join(char for char in text if char.isprintable() or char.isspace()).split())


@dataclass(frozen=True, slots=True)
class SceneObject:
    """A node of a scene graph. Only queries use the fields after `attributes`."""

    name: str
    attributes: tuple[str, ...] = ()
    negated_attributes: tuple[str, ...] = ()
    absent: bool = False
    """No object has these attributes and relationships. Related absent objects are negated jointly."""
    min_count: int = 1
    max_count: int | None = None
    position: tuple[str, ...] = ()
    """Regions of the frame, from `POSITIONS`."""
    alternative_to: int | None = None
    """Index of the first object of a group, of which one member must hold."""

    @property
    def phrase(self) -> str:
        return " ".join((*self.attributes, self.name))

    def to_dict(self) -> dict[str, Any]:
        """Return the public JSON form, which omits query fields at their defaults."""
        optional_fields: tuple[tuple[str, Any, Any], ...] = (
            ("negated_attributes", list(self.negated_attributes), []),
            ("absent", self.absent, False),
            ("min_count", self.min_count, 1),
            ("max_count", self.max_count, None),
            ("position", list(self.position), []),
            ("alternative_to", self.alternative_to, None),
        )
        return {"name": self.name, "attributes": list(self.attributes)} | {
            key: value for key, value, default in optional_fields if value != default
        }


@dataclass(frozen=True, slots=True)
class Relationship:
    """An edge of a scene graph. `subject` and `object` index the graph's objects."""

    subject: int
    predicate: str
    object: int


@dataclass(frozen=True, slots=True)
class SceneGraph:
    objects: tuple[SceneObject, ...]
    relationships: tuple[Relationship, ...] = ()
    caption: str = ""
    """Text that is matched against the whole photo."""
    negated_captions: tuple[str, ...] = ()
    """Texts that must not match the whole photo."""

    def get_triplet(self, relationship: Relationship) -> tuple[str, str, str]:
        """Return the subject's name, the predicate and the object's name."""
        subject, target = self.objects[relationship.subject], self.objects[relationship.object]
        return subject.name, relationship.predicate, target.name

    def to_dict(self) -> dict[str, Any]:
        """Return the public JSON form, which omits empty captions."""
        captions = {"caption": self.caption, "negated_captions": list(self.negated_captions)}
        return {
            "objects": [scene_object.to_dict() for scene_object in self.objects],
            "relationships": [
                {"subject": edge.subject, "predicate": edge.predicate, "object": edge.object}
                for edge in self.relationships
            ],
        } | {key: value for key, value in captions.items() if value}

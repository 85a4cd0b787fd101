"""Incremental construction of a scene graph from mentions, each of which has zero or more nodes."""

from dataclasses import dataclass, field, replace
from itertools import cycle, pairwise

from sg_retrieval.core.graph import MAX_ATTRIBUTES, MAX_COUNT, Relationship, SceneGraph, SceneObject
from sg_retrieval.parsing import taxonomy
from sg_retrieval.parsing.inflection import NEGATED_PREFIX, PRIVATIVE_PREFIX, singularize
from sg_retrieval.parsing.nesting import find_connected
from sg_retrieval.parsing.phrases import MAX_NAME_LENGTH, NounPhrase

MAX_OBJECTS = 20
_OPPOSITE_POSITIONS = {
    "left": "right", "right": "left", "top": "bottom", "bottom": "top",
    "foreground": "background", "background": "foreground",
}  # fmt: skip


@dataclass(eq=False, slots=True)
class Mention:
    """The nodes of one noun phrase: two for "two dogs", and none for "sunset"."""

    name: str
    indices: range
    plural: bool = False
    absent: bool = False
    selected_count: int = 0


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """The state of a builder before a predicate, from which an alternative to that predicate starts."""

    objects: tuple[SceneObject, ...]
    relationships: tuple[Relationship, ...]


@dataclass(slots=True)
class GraphBuilder:
    mentions: list[Mention] = field(default_factory=list)
    objects: list[SceneObject] = field(default_factory=list)
    relationships: list[Relationship] = field(default_factory=list)
    negated_captions: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    discarded_indices: set[int] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    omitted_labels: list[str] = field(default_factory=list)
    """Objects that apply to only one alternative in a way that a graph cannot express."""

    def add_mention(self, phrase: NounPhrase, implied_count: int = 1) -> Mention:
        """Add the nodes of `phrase`. Past `MAX_OBJECTS`, a count becomes `min_count` and a name is unused."""
        first_index = len(self.objects)
        count = phrase.count or implied_count
        min_count, max_count = phrase.count_range or (1, None)
        absent = phrase.negated or max_count == 0
        if absent:
            count, min_count, max_count = 1, 1, None
        elif phrase.count_range or first_index + count > MAX_OBJECTS:
            count, min_count = 1, min_count if phrase.count_range else count
        if min_count == 0 and not self.objects:
            # "At most two dogs" asks for dogs, unlike "a street with at most two cars".
            min_count = 1
        if not phrase.has_box or first_index >= MAX_OBJECTS:
            count = 0
        max_count = max_count and min(max_count, MAX_COUNT)
        node = SceneObject(
            phrase.name, absent=absent, min_count=min(min_count, MAX_COUNT), max_count=max_count
        )
        self.objects += [node] * count
        mention = Mention(
            phrase.name, range(first_index, first_index + count), phrase.plural or count > 1, absent
        )
        self.mentions.append(mention)
        if count:
            self.add_attributes(mention, phrase.attributes)
        elif absent:
            self.negated_captions.append(phrase.text or phrase.name)
        else:
            negated = [word for word in (*phrase.attributes, phrase.name) if word.startswith(NEGATED_PREFIX)]
            self.add_attributes(mention, tuple(negated))
            self.unused.append(phrase.name if negated else phrase.text or phrase.name)
        return mention

    def select_member(self) -> Mention | None:
        """Return the next member of the latest counted mention: "two men, one sitting and one standing"."""
        for group in reversed(self.mentions):
            if len(group.indices) > max(1, group.selected_count):
                group.selected_count += 1
                return Mention(group.name, group.indices[group.selected_count - 1 : group.selected_count])
        return None

    def add_attributes(self, mention: Mention | None, attributes: tuple[str, ...]) -> None:
        """Add `attributes` to the nodes of `mention`. Without nodes, they describe the whole photo."""
        for attribute in attributes:
            word = attribute.removeprefix(NEGATED_PREFIX)
            negated = word != attribute
            if attribute.startswith(PRIVATIVE_PREFIX):
                name = singularize(attribute.removeprefix(PRIVATIVE_PREFIX))
                target = self.add_mention(
                    NounPhrase(name, negated=True, has_box=not taxonomy.is_abstract(name))
                )
                self.add_relationships([mention] if mention else [], "with", target)
            elif (
                not word
                or not mention
                or not mention.indices
                or word in taxonomy.STYLES
                or len(word) > MAX_NAME_LENGTH
            ):
                (self.negated_captions if negated else self.unused).append(word)
            else:
                for index in mention.indices:
                    node = self.objects[index]
                    if negated:
                        node = replace(node, negated_attributes=_append_unique(node.negated_attributes, word))
                    else:
                        node = replace(node, attributes=_append_unique(node.attributes, word))
                    self.objects[index] = node

    def has_attributes(self, mention: Mention, attributes: tuple[str, ...]) -> bool:
        return bool(mention.indices) and set(attributes) <= set(self.objects[mention.indices[0]].attributes)

    def set_position(self, mention: Mention, position: tuple[str, ...], negated: bool) -> None:
        """Set the position of `mention`, or the opposite position if `negated`."""
        if negated:
            position = tuple(_OPPOSITE_POSITIONS[region] for region in position[-1:] if region != "center")
        for index in mention.indices:
            node = self.objects[index]
            kept = tuple(
                region for region in node.position if _OPPOSITE_POSITIONS.get(region) not in position
            )
            self.objects[index] = replace(node, position=tuple(dict.fromkeys(kept + position)))

    def add_relationships(self, subjects: list[Mention], predicate: str, target: Mention) -> bool:
        """Relate `subjects` to `target` pairwise: two men on two horses are not each on both.

        Return False if there is no pair of distinct nodes.
        """
        # "A tv but no chairs in a room" locates only the tv.
        subjects = [mention for mention in subjects if not mention.absent] or subjects
        sources = [index for index in _collect_indices(subjects) if index not in target.indices]
        if not sources or not target.indices:
            return False
        if predicate in ("with", "has", "have") and (
            target.absent or not self.objects[target.indices[0]].min_count
        ):
            # An absence covers the whole photo, unless the object would be worn or held.
            if not taxonomy.is_animate(subjects[-1].name):
                return True
            if taxonomy.is_clothing(target.name):
                predicate = "wearing"
            elif not (taxonomy.is_body_part(target.name) or taxonomy.is_handheld(target.name)):
                return True
        is_in_scene = predicate in ("in", "on", "at") and taxonomy.is_scene_word(target.name)
        if is_in_scene and subjects[-1].absent and not target.absent:
            return True
        pair_count = max(len(sources), len(target.indices))
        pairs = zip(range(pair_count), cycle(sources), cycle(target.indices), strict=False)
        self.relationships += [Relationship(source, predicate, end) for _, source, end in pairs]
        return True

    def add_reciprocal_relationships(self, mentions: list[Mention], predicate: str) -> bool:
        """Relate each node to the next, for "each other". Return False if there are fewer than two."""
        indices = _collect_indices(mentions)
        self.relationships += [Relationship(first, predicate, second) for first, second in pairwise(indices)]
        return len(indices) > 1

    def remove_relationships(self, predicate: str, target: Mention) -> None:
        self.relationships = [
            edge
            for edge in self.relationships
            if edge.predicate != predicate or edge.object not in target.indices
        ]

    def add_alternative(self, first: Mention, second: Mention, shares_count: bool = False) -> None:
        """Put `second` in the group of alternatives of `first`, whose count it has if `shares_count`."""
        if first.absent:
            return
        if second.absent:
            # An absence cannot be an alternative, so neither side of "a hat or no hat" is required.
            self._omit_objects(_collect_indices([first, second]))
            return
        indices = [
            index for index in _collect_indices([first, second]) if index not in self.discarded_indices
        ]
        if len(indices) != 2 or not first.indices or not second.indices:
            # One alternative has no box, so the other must not be required.
            self.discarded_indices.update(indices)
            self.unused += [mention.name for mention in (first, second) if mention.indices]
            return
        if self.objects[indices[0]].min_count and not self.objects[indices[1]].min_count:
            # With a minimum of 0, a photo with neither object would match.
            self.objects[indices[1]] = replace(self.objects[indices[1]], min_count=1)
        elif shares_count and not self.objects[indices[0]].min_count:
            # "A street with at most two cars or trucks" limits both, as "no cars or trucks" does.
            return
        roots = {self._get_group_index(index) for index in indices}
        for index, node in enumerate(self.objects):
            if index != min(roots) and self._get_group_index(index) in roots:
                self.objects[index] = replace(node, alternative_to=min(roots))

    def restrict_to_alternative(self, subject: Mention, mentions: list[Mention]) -> None:
        """Omit those of `mentions` that the graph would require whichever alternative to `subject` holds."""
        groups = set(map(self._get_group_index, subject.indices))
        groups -= set(map(self._get_group_index, self.discarded_indices))
        heads = [index for index in range(len(self.objects)) if self._get_group_index(index) in groups]
        connected = find_connected(self.relationships, heads)
        self._omit_objects([index for index in _collect_indices(mentions) if index not in connected])

    def _omit_objects(self, indices: list[int]) -> None:
        for index in indices:
            if index not in self.discarded_indices:
                self.omitted_labels.append("no " * self.objects[index].absent + self.objects[index].name)
        self.discarded_indices.update(indices)

    def create_checkpoint(self) -> Checkpoint:
        return Checkpoint(tuple(self.objects), tuple(self.relationships))

    def branch_mention(self, mention: Mention, checkpoint: Checkpoint) -> Mention:
        """Add an alternative to `mention` that has its state at `checkpoint`."""
        index = len(self.objects)
        if len(mention.indices) != 1 or mention.indices[0] >= len(checkpoint.objects) or index >= MAX_OBJECTS:
            return replace(mention, indices=range(0))
        (original,) = mention.indices
        self.objects.append(replace(checkpoint.objects[original], alternative_to=None))
        for edge in checkpoint.relationships:
            if edge.subject == original:
                self.relationships.append(replace(edge, subject=index))
            elif edge.object == original:
                self.relationships.append(replace(edge, object=index))
        branch = replace(mention, indices=range(index, index + 1))
        self.add_alternative(mention, branch)
        return branch

    def build_graph(self) -> SceneGraph:
        discarded_groups = set(map(self._get_group_index, self.discarded_indices))
        kept = [
            index
            for index in range(len(self.objects))
            if self._get_group_index(index) not in discarded_groups
        ]
        new_indices: dict[int | None, int] = {index: new_index for new_index, index in enumerate(kept)}
        objects = (self.objects[index] for index in kept)
        return SceneGraph(
            tuple(replace(node, alternative_to=new_indices.get(node.alternative_to)) for node in objects),
            tuple(
                Relationship(new_indices[edge.subject], edge.predicate, new_indices[edge.object])
                for edge in dict.fromkeys(self.relationships)
                if edge.subject in new_indices and edge.object in new_indices
            ),
            negated_captions=tuple(self.negated_captions),
        )

    def _get_group_index(self, index: int) -> int:
        first_index = self.objects[index].alternative_to
        return index if first_index is None else first_index


def _append_unique(attributes: tuple[str, ...], attribute: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*attributes, attribute)))[:MAX_ATTRIBUTES]


def _collect_indices(mentions: list[Mention]) -> list[int]:
    return list(dict.fromkeys(index for mention in mentions for index in mention.indices))

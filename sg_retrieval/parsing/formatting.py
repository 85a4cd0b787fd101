"""One-line text representation of a scene graph."""

from collections import Counter

from sg_retrieval.core.graph import SceneGraph, SceneObject


def get_object_labels(graph: SceneGraph) -> tuple[str, ...]:
    """Return each object's name, numbered where it is not unique: "dog 1", "dog 2", "sofa"."""
    totals = Counter(scene_object.name for scene_object in graph.objects)
    counts: Counter[str] = Counter()
    labels = []
    for scene_object in graph.objects:
        name = scene_object.name
        counts[name] += 1
        labels.append(f"{name} {counts[name]}" if totals[name] > 1 else name)
    return tuple(labels)


def format_count(scene_object: SceneObject) -> str:
    """Return the count constraint, such as "at least 3", or "" for the default."""
    match scene_object.min_count, scene_object.max_count:
        case 1, None:
            return ""
        case minimum, None:
            return f"at least {minimum}"
        case 0, maximum:
            return f"at most {maximum}"
        case minimum, maximum if minimum != maximum:
            return f"{minimum} to {maximum}"
    return f"exactly {scene_object.min_count}"


def _format_position(position: tuple[str, ...]) -> str:
    if not position:
        return ""
    preposition = {"left": "on", "right": "on", "top": "at", "bottom": "at"}.get(position[0], "in")
    return f"{preposition} the {' '.join(position)}"


def format_graph(graph: SceneGraph) -> str:
    """Return a line such as "[man] on [boat: small, white]; [no gull]".

    An object's constraints appear at its first mention. The caption appears if no object is required.
    """
    labels = get_object_labels(graph)
    mentioned: set[int] = set()

    def format_object(index: int) -> str:
        scene_object = graph.objects[index]
        label = f"no {labels[index]}" if scene_object.absent else labels[index]
        if index in mentioned:
            return f"[{label}]"
        mentioned.add(index)
        constraints = [
            *scene_object.attributes,
            *(f"not {attribute}" for attribute in scene_object.negated_attributes),
            format_count(scene_object),
            _format_position(scene_object.position),
        ]
        details = ", ".join(filter(None, constraints))
        return f"[{label}: {details}]" if details else f"[{label}]"

    groups: dict[int, list[int]] = {}
    for index, scene_object in enumerate(graph.objects):
        first_index = index if scene_object.alternative_to is None else scene_object.alternative_to
        groups.setdefault(first_index, []).append(index)
    parts = [" or ".join(map(format_object, group)) for group in groups.values() if len(group) > 1]
    parts += [
        f"{format_object(edge.subject)} {edge.predicate} {format_object(edge.object)}"
        for edge in graph.relationships
    ]
    parts += [format_object(index) for index in range(len(labels)) if index not in mentioned]
    if graph.caption and all(scene_object.absent for scene_object in graph.objects):
        parts.insert(0, f'"{graph.caption}"')
    return "; ".join(parts + [f'not "{caption}"' for caption in graph.negated_captions])

"""Seeded random problems, and reference results by enumeration and by variable elimination."""

import numpy as np

from sg_retrieval.core.boxes import compute_iou_matrix
from sg_retrieval.inference.factors.mixture import pack_mixture
from sg_retrieval.inference.factors.network import PAIR_FEATURE_COUNT, pack_networks
from sg_retrieval.inference.factors.pairwise import compute_edge_table
from sg_retrieval.inference.problem import MIXTURE, NETWORK, Candidates, Query

TERM_COUNT = 6
FIELD_COUNT = 5
UNIT_COUNT = 32


def generate_boxes(rng, count):
    return np.hstack([rng.uniform(0, 0.5, (count, 2)), rng.uniform(0.15, 0.7, (count, 2))]).astype(np.float32)


def generate_mixture(rng, components):
    roots = rng.normal(0, 0.4, (components, 4, 4))
    means = rng.normal([0, 0, 1, 1], 0.5, (components, 4))
    return rng.dirichlet(np.ones(components)), means, roots @ roots.mT + 0.05 * np.eye(4)


def generate_edge_parameters(rng, form):
    if form == MIXTURE:
        return pack_mixture(*generate_mixture(rng, rng.integers(1, 4)), rng.uniform(0, 1), rng.normal(1), 3)
    weights = (
        rng.normal(0, 0.3, (UNIT_COUNT, PAIR_FEATURE_COUNT)),
        *rng.normal(0, 0.3, (2, 1, UNIT_COUNT)),
        rng.normal(0, 0.3, 1),
    )
    return pack_networks(*weights, bounds=(-rng.uniform(0.2, 1.5), rng.uniform(0.2, 1.5)))[0]


def generate_candidates(rng, box_counts, spread=1.0):
    offsets = np.cumsum([0, *box_counts])
    boxes = np.hstack([generate_boxes(rng, offsets[-1]), rng.uniform(0.1, 1, (offsets[-1], FIELD_COUNT - 4))])
    scores = rng.normal(-1, spread, (TERM_COUNT, offsets[-1])).astype(np.float32)
    peaks = [
        photo_scores.max(axis=1, initial=-np.inf) for photo_scores in np.split(scores, offsets[1:-1], axis=1)
    ]
    return Candidates(offsets, boxes.astype(np.float32), scores, np.ascontiguousarray(np.transpose(peaks)))


def generate_edges(rng, node_count, count):
    """The graph may be disconnected or cyclic, and may have parallel edges."""
    return [rng.choice(node_count, 2, replace=False) for _ in range(count if node_count > 1 else 0)]


def generate_forest(rng, node_count):
    """The graph has no cycles, except for parallel edges."""
    labels = rng.permutation(node_count)
    pairs = [(labels[node], labels[rng.integers(node)]) for node in range(1, node_count)]
    return [rng.permutation(pair) for pair in pairs for _ in range(rng.choice([0, 1, 1, 1, 2]))]


def generate_query(rng, node_count, pairs, form=None, missing=None, exclusive=None):
    """Options that are None are chosen at random."""
    form = rng.choice([MIXTURE, NETWORK]) if form is None else form
    missing = rng.random() < 0.5 if missing is None else missing
    exclusive = rng.random() < 0.5 if exclusive is None else exclusive
    # Nodes of one group share a term, as objects of one name do, so they compete for the same boxes.
    groups = rng.integers(0, min(node_count // 2 + 1, TERM_COUNT), node_count)
    terms = [[group, *rng.choice(TERM_COUNT, rng.integers(0, 3))] for group in groups]
    allowed = missing & (rng.random(node_count) < 0.8)
    return Query(
        node_offsets=np.cumsum([0, *map(len, terms)], dtype=np.int32),
        node_terms=np.array([term for node_terms in terms for term in node_terms], np.int32),
        node_missing=np.where(allowed, rng.normal(-1.5, 1, node_count), -np.inf).astype(np.float32),
        node_groups=groups.astype(np.int32),
        max_overlap=rng.uniform(0.2, 0.7) if exclusive else 1.0,
        edges=np.array(pairs, np.int32).reshape(-1, 2),
        edge_form=form,
        edge_parameters=np.array([generate_edge_parameters(rng, form) for _ in pairs], np.float32),
        edge_missing=rng.normal(-0.3, 0.8, len(pairs)).astype(np.float32),
    )


def generate_small_problem(seed, forest=False, **query_options):
    """Three photos, each with few enough groundings to enumerate."""
    rng = np.random.default_rng(seed)
    node_count = rng.integers(1, 7)
    pairs = (
        generate_forest(rng, node_count)
        if forest
        else generate_edges(rng, node_count, rng.integers(0, 2 * node_count + 2))
    )
    max_box_count = min(int(100_000 ** (1 / node_count)), 70)
    box_counts = [max_box_count, *rng.integers(0, max_box_count, 2)]
    candidates = generate_candidates(rng, box_counts, spread=rng.choice([0.1, 1.0]))
    return generate_query(rng, node_count, pairs, **query_options), candidates


def build_factors(query, candidates, photo):
    """Return the unary scores, and a table per edge and exclusive pair. MISSING is the last state."""
    box_slice = slice(*candidates.offsets[photo : photo + 2])
    boxes, node_count = candidates.boxes[box_slice], len(query.node_missing)
    unary = [
        np.append(candidates.term_scores[terms, box_slice].sum(axis=0), missing).astype(float)
        for terms, missing in zip(
            np.split(query.node_terms, query.node_offsets[1:-1]), query.node_missing, strict=False
        )
    ]
    tables = [
        (
            *endpoints,
            np.pad(
                compute_edge_table(query, edge, boxes, boxes),
                (0, 1),
                constant_values=query.edge_missing[edge],
            ),
        )
        for edge, endpoints in enumerate(query.edges)
    ]
    if query.max_overlap < 1:
        overlap = compute_iou_matrix(boxes[:, :4].astype(float), boxes[:, :4].astype(float))
        penalties = np.pad(np.where(overlap > query.max_overlap, -np.inf, 0), (0, 1))
        groups = query.node_groups
        tables += [(a, b, penalties) for a in range(node_count) for b in range(a) if groups[a] == groups[b]]
    return unary, tables


def enumerate_scores(query, candidates, photo):
    """Return the score of every grounding, with one axis per node."""
    unary, tables = build_factors(query, candidates, photo)
    states = np.ix_(*(range(len(scores)) for scores in unary))
    total = sum(scores[state] for scores, state in zip(unary, states, strict=True))
    return total + sum(table[states[a], states[b]].astype(float) for a, b, table in tables)


def score_grounding(query, candidates, photo, boxes):
    unary, tables = build_factors(query, candidates, photo)
    total = sum(scores[box] for scores, box in zip(unary, boxes, strict=True))
    return total + sum(float(table[boxes[a], boxes[b]]) for a, b, table in tables)


def maximize_by_elimination(query, candidates, photo):
    """Textbook variable elimination on full tables, smallest bucket first."""
    unary, tables = build_factors(query, candidates, photo)

    def align_axes(scores, nodes):
        shape = [len(unary[0]) if node in nodes else 1 for node in range(len(unary))]
        return scores.astype(float).transpose(np.argsort(nodes)).reshape(shape)

    terms = [align_axes(scores, [node]) for node, scores in enumerate(unary)]
    terms += [align_axes(table, [a, b]) for a, b, table in tables]
    remaining = set(range(len(unary)))
    while remaining:
        buckets = {node: [term for term in terms if term.shape[node] > 1] for node in remaining}
        node = min(
            remaining,
            key=lambda node: np.prod(np.max([term.shape for term in buckets[node]], axis=0), dtype=float),
        )
        terms = [term for term in terms if term.shape[node] == 1] + [
            sum(buckets[node]).max(axis=node, keepdims=True)
        ]
        remaining.remove(node)
    return sum(terms).item()

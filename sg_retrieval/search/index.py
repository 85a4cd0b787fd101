"""The public interface of an index, for Python programs, the commands and the web server."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from datetime import date, datetime
from functools import partial
from itertools import batched
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import platformdirs

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.core.photo_files import get_file_signature
from sg_retrieval.core.store import PathLike
from sg_retrieval.inference.options import Inference
from sg_retrieval.models.open_vocabulary.graph_prediction import MIN_PROBABILITY
from sg_retrieval.models.open_vocabulary.photo_batch import match_predicates
from sg_retrieval.search.filters import PhotoFilter, PhotoReference, convert_path, find_photo_index
from sg_retrieval.search.matching import GraphMatcher
from sg_retrieval.search.photo_graphs import (
    Example,
    build_example,
    describe_photo,
    encode_query,
    find_matching_instances,
    predict_photo_graph,
)
from sg_retrieval.search.query import (
    AnyQuery,
    format_parser_notes,
    format_predicate_notes,
    parse_query,
    scale_batch_size,
)
from sg_retrieval.search.ranking import MIN_REDUCTION, Ranking
from sg_retrieval.search.results import Grounding, Match, PhotoGraph, Results
from sg_retrieval.search.sketches import MAX_UNSKETCHED_PHOTOS
from sg_retrieval.search.snapshot import Snapshot, SnapshotReader, summarize_index

INFERENCE = Inference(solver="beam", beam_width=10)
"""The settings of the `modern` preset, so that its table measures what a search does."""
SHORTLIST = MAX_UNSKETCHED_PHOTOS // MIN_REDUCTION
INSTANCE_BATCH_SIZE = 128


def resolve_index_directory(directory: PathLike | None) -> Path:
    """Return `directory` with "~" expanded, or for None the default index in the user's data directory."""
    if directory is None:
        return platformdirs.user_data_path("sg-retrieval") / "index"
    return convert_path("folder", directory)


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name} is {value!r}. Pass an integer of at least 1.")


def _convert_probability(min_probability: object) -> float:
    """Return the score, or log odds, of `min_probability`."""
    if not isinstance(min_probability, Real) or not 0 <= (probability := float(min_probability)) <= 1:
        raise InputError(f"min_probability is {min_probability!r}. Pass a number from 0 to 1.")
    with np.errstate(divide="ignore"):
        return float(np.log(probability) - np.log1p(-probability))


class Index:
    """A thread-safe reader. Each call sees all photos that any process has indexed by then."""

    def __init__(
        self,
        folder: PathLike | None = None,
        *,
        inference: Inference = INFERENCE,
        shortlist: int | None = SHORTLIST,
        device: str = "auto",
        map_sketches: bool = False,
    ) -> None:
        """Open the index in `folder`. A search scores at least `shortlist` photos, or for None all.

        `map_sketches` makes the first search of a large index faster, but the process then crashes if
        another program overwrites the index's files in place.
        """
        self.folder = resolve_index_directory(folder).absolute()
        if not isinstance(inference, Inference):
            raise InputError(f"inference has type {type(inference).__name__}. Pass an Inference.")
        if shortlist is not None:
            _check_count("shortlist", shortlist)
        self.inference, self.shortlist, self._device = inference, shortlist, device
        self._map_sketches = map_sketches
        self._threads = os.process_cpu_count() or 1
        self._read_snapshot = SnapshotReader(self.folder, device, map_sketches).read_snapshot
        self._read_snapshot(lambda _: None)

    @classmethod
    def build(
        cls,
        photos: PathLike,
        folder: PathLike | None = None,
        pack: PathLike | None = None,
        *,
        device: str = "auto",
        networks: Sequence[PathLike] = (),
        threads: int | None = None,
        exclude: Sequence[str] | None = None,
        prune: bool = False,
        verify: bool = False,
    ) -> Self:
        """Create or update the index of `photos` in `folder`, as `sg-retrieval index` does, and open it."""
        from sg_retrieval.search.builder import update_index

        if threads is not None:
            _check_count("threads", threads)
        update_index(
            convert_path("photos", photos),
            resolve_index_directory(folder),
            convert_path("pack", pack) if pack else None,
            device=device,
            networks=[convert_path("networks", directory) for directory in networks],
            threads=threads,
            exclude=[exclude] if isinstance(exclude, str) else exclude,
            prune=prune,
            verify=verify,
        )
        return cls(folder, device=device)

    def __len__(self) -> int:
        return self._read_snapshot(lambda snapshot: len(snapshot.gallery))

    def __reduce__(self) -> tuple[Callable[[], Index], tuple[()]]:
        """A copy opens the same directory, so `Results`, which refer to their index, can be copied too."""
        options: dict[str, Any] = {
            "inference": self.inference,
            "shortlist": self.shortlist,
            "device": self._device,
            "map_sketches": self._map_sketches,
        }
        return partial(type(self), self.folder, **options), ()

    def __repr__(self) -> str:
        return f"Index({str(self.folder)!r})"

    @property
    def photos(self) -> tuple[str, ...]:
        """The ids of the searchable photos, sorted. `path_of` gives their paths."""
        return self._read_snapshot(lambda snapshot: snapshot.gallery.sorted_ids)

    @property
    def directories(self) -> tuple[str, ...]:
        """The sorted directories that directly hold a searchable photo, with "" for the photo directory."""
        return self._read_snapshot(lambda snapshot: snapshot.gallery.directories)

    @property
    def predicates(self) -> tuple[str, ...]:
        """The relationships that the pack was trained on. Any other is mapped to one of these."""
        return self._read_snapshot(lambda snapshot: snapshot.model.pack.potentials.pairs.predicates.words)

    def path_of(self, photo: str) -> Path:
        """Return the path of the photo with this id. Raise KeyError if it is not indexed."""
        gallery = self._read_snapshot(lambda snapshot: snapshot.gallery)
        if not isinstance(photo, str) or gallery.find_id(photo) is None:
            raise KeyError(photo)
        return gallery.directory / photo

    def get_info(self) -> dict[str, Any]:
        """Return what the index holds, as `sg-retrieval info --json` prints it."""
        return self._read_snapshot(partial(summarize_index, self.folder))

    def load_models(self) -> None:
        """Load the text encoders and compile the solver now, instead of during the first search."""
        self.search("dog on a red sofa", top=1)

    def search(
        self,
        query: AnyQuery | None = None,
        top: int = 10,
        among: Iterable[PhotoReference] | None = None,
        *,
        like: PhotoReference | Example | None = None,
        after: str | date | None = None,
        before: str | date | None = None,
        subdirectory: PathLike | None = None,
        sort: Literal["score", "date"] = "score",
        min_probability: float = 0.0,
    ) -> Results:
        """Return the `top` photos that best fit `query`, each with a box for every object.

        `like` is a photo, or the result of `read_example`, to resemble. Its graph is the default `query`.
        `among` restricts the search to some matches, ids or paths, and `subdirectory` to the photos below it.
        `after` keeps photos taken at or after the start of a date, and `before` those taken before its start.
        `sort="date"` orders the likely photos newest first, and then the rest. Copies are one match.
        `min_probability` keeps the photos that `query` is at least that likely to be true of.
        """
        _check_count("top", top)
        min_score = _convert_probability(min_probability)
        if sort not in ("score", "date"):
            raise InputError(f"sort is {sort!r}. Pass 'score' or 'date'.")
        photo_filter = PhotoFilter(among, subdirectory, after, before)
        example = like if like is None or isinstance(like, Example) else self.read_example(like)
        parsed = parse_query(example.graph if example and query is None else query)
        graph = parsed.graph

        def search_snapshot(snapshot: Snapshot) -> Results:
            # A process's first search loads the text encoders and the photos, which can overlap.
            with ThreadPoolExecutor(1) as pool:
                encoding = pool.submit(copy_context().run, encode_query, snapshot.model, graph, example)
                indices, filter_notes = photo_filter.select_photos(snapshot.gallery)
                count = max(self.shortlist, top) if self.shortlist and among is None else None
                ranking = Ranking(snapshot, graph, indices, count, self._threads)
                ranking.preload_photos()
            embeddings = encoding.result()
            predicate_matches = match_predicates(snapshot.model.pack.potentials, graph, embeddings)
            notes = [
                *format_parser_notes(parsed),
                *format_predicate_notes(graph, predicate_matches),
                *filter_notes,
            ]
            matches = ranking.find_matches(embeddings, self.inference, top, min_score)
            if sort == "date":
                matches.sort(key=lambda match: (match.is_likely, match.taken or datetime.min), reverse=True)
            if moved := [match.photo for match in matches if not get_file_signature(match.path)]:
                notes.append(
                    f"Results whose files were moved or deleted since indexing: {len(moved):,}, such as "
                    f"{moved[0]!r}. Run `sg-retrieval index` again."
                )
            return Results(graph, tuple(matches), tuple(notes), self._find_instances)

        return self._read_snapshot(search_snapshot)

    def read_example(self, photo: PhotoReference, box: Sequence[float] | None = None) -> Example:
        """Return a photo, which need not be indexed, as a query for `search(like=...)`.

        With `box` (x, y, width and height in pixels), the example is the object in that box.
        """
        return self._read_snapshot(
            lambda snapshot: build_example(
                snapshot.model, describe_photo(snapshot.model, photo, snapshot.gallery), box
            )
        )

    def extract_graph(self, photo: PhotoReference, min_probability: float = MIN_PROBABILITY) -> PhotoGraph:
        """Return the predicted scene graph of a photo, which need not be indexed, with its boxes."""
        _convert_probability(min_probability)
        return self._read_snapshot(
            lambda snapshot: predict_photo_graph(
                snapshot.model, describe_photo(snapshot.model, photo, snapshot.gallery), min_probability
            )
        )

    def _find_instances(self, graph: SceneGraph, matches: Sequence[Match]) -> list[PhotoGraph]:
        def search_snapshot(snapshot: Snapshot) -> list[PhotoGraph]:
            model, gallery = snapshot.model, snapshot.gallery
            embeddings, indices = (
                model.encode_graph(graph),
                [find_photo_index(gallery, match) for match in matches],
            )
            graphs: dict[int, PhotoGraph] = {}
            for chunk in batched(sorted(indices), scale_batch_size(INSTANCE_BATCH_SIZE, graph), strict=False):
                batch = gallery.load_batch(np.array(chunk))
                graphs.update(
                    zip(chunk, find_matching_instances(model, batch, graph, embeddings), strict=True)
                )
            return [graphs[index] for index in indices]

        return self._read_snapshot(search_snapshot)

    def groundings(self, query: AnyQuery, photo: PhotoReference, count: int = 3) -> tuple[Grounding, ...]:
        """Return up to `count` different groundings of `query` in `photo`, starting with that of `search`."""
        _check_count("count", count)
        graph = parse_query(query).graph

        def find_groundings(snapshot: Snapshot) -> tuple[Grounding, ...]:
            batch = snapshot.gallery.load_batch(np.array([find_photo_index(snapshot.gallery, photo)]))
            matcher = GraphMatcher(
                snapshot.model.pack, batch, graph, snapshot.model.encode_graph(graph), self.inference
            )
            return tuple(matcher.find_groundings(0, count))

        return self._read_snapshot(find_groundings)

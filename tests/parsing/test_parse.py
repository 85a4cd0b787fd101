import re
import subprocess
import sys
from pathlib import Path

import pytest

from sg_retrieval.core.errors import InputError
from sg_retrieval.parsing.formatting import format_graph
from sg_retrieval.parsing.inflection import lemmatize_verb, singularize
from sg_retrieval.parsing.parse import parse

REPOSITORY = Path(__file__).parents[2]


def read_examples(file_name):
    lines = (Path(__file__).parent / "sentences" / file_name).read_text(encoding="utf-8").splitlines()
    return [line.split(" => ") for line in lines if not line.startswith("#")]


def format_parse(text):
    """Return 'graph ~ unused words @ "caption"'. The caption appears if it differs from `text`."""
    parsed = parse(text)
    unused = f" ~ {', '.join(parsed.unused)}" if parsed.unused else ""
    caption = f' @ "{parsed.graph.caption}"' if parsed.graph.caption != text else ""
    return format_graph(parsed.graph) + unused + caption


def test_parse_returns_public_json_form():
    assert parse("A standing MAN on a white boat").graph.to_dict() == {
        "objects": [{"name": "man", "attributes": ["standing"]}, {"name": "boat", "attributes": ["white"]}],
        "relationships": [{"subject": 0, "predicate": "on", "object": 1}],
        "caption": "A standing MAN on a white boat",
    }


@pytest.mark.parametrize("file_name", ["everyday.txt", "short_queries.txt", "alternatives.txt"])
def test_parse_matches_labeled_examples(file_name):
    expected = dict(read_examples(file_name))
    assert {text: format_parse(text) for text in expected} == expected


def test_parse_matches_documented_examples():
    page = (REPOSITORY / "docs/queries.md").read_text(encoding="utf-8")
    expected = dict(re.findall(r"\| ([^|]+) \| `(\[.+)` \|", page))
    assert len(expected) >= 10
    assert {text: format_graph(parse(text).graph) for text in expected} == expected


@pytest.mark.parametrize(("file_name", "min_correct"), [("held_out.txt", 94), ("held_out_short.txt", 39)])
def test_parse_accuracy_on_held_out_examples(file_name, min_correct):
    examples = read_examples(file_name)
    assert sum(format_graph(parse(text).graph) == expected for text, expected in examples) >= min_correct


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "is empty"),
        (" \n\N{ZERO WIDTH SPACE}", "is empty"),
        ("dog " * 251, "1,004 characters"),
        ("beach" + "".join(f" - summer {year}" for year in range(2000, 2021)), "at most 20"),
    ],
    ids=["empty", "blank", "length", "exclusions"],
)
def test_parse_rejects_text_outside_limits(text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        parse(text)


@pytest.mark.parametrize(
    ("text", "expected_fragments"),
    [
        ("a dog on a sofa", []),
        ("street with no cars", []),
        ("a taxi in Rome at night", ["whole photo: rome, night."]),
        ("golden hour", ["No object"]),
        ("una mujer con un paraguas", ["English", "No object"]),
        ("dog \N{CJK UNIFIED IDEOGRAPH-732B}", ["English", "whole photo"]),
        ("beach 2021", ["whole photo: 2021", "date filter"]),
        ("a cup on a saucer or a camera on a tripod", []),
        ("a book on a table or a lamp next to a bed", ['"lamp" was read as an alternative to "book"']),
        (
            "a man on a bike or a skateboard on a street",
            ['"skateboard" was read as an alternative to "bike"'],
        ),
        ("a street with no cars or a beach with no people", ['one side of "or": no car, no person.']),
        ("a man with a hat or no hat", ['one side of "or": hat, no hat.']),
        ("twenty dogs and a cat", ["whole photo: cat", "at most 20 objects"]),
    ],
)
def test_parse_notes_what_the_graph_omits(text, expected_fragments):
    for note, fragment in zip(parse(text).notes, expected_fragments, strict=True):
        assert fragment in note


def test_parse_repeats_objects_up_to_the_limit():
    assert len(parse("twenty dogs").graph.objects) == 20
    assert format_parse("21 dogs") == "[dog: at least 21]"


@pytest.mark.parametrize(
    "text",
    [
        "  A DOG THAT ISN'T BLACK  ",
        "a dog that isn\N{RIGHT SINGLE QUOTATION MARK}t\N{NO-BREAK SPACE}black\r\n",
        "\N{ZERO WIDTH NO-BREAK SPACE}a \N{FULLWIDTH LATIN SMALL LETTER D}og that isnt black.",
    ],
)
def test_parse_ignores_typing_variants(text):
    graph = parse(text).graph
    assert (format_graph(graph), graph.caption.lower()) == ("[dog: not black]", "a dog")


def test_singularize_handles_regular_and_irregular_plurals():
    plurals = "buses, boxes, vases, berries, cookies, ties, knives, shoes, firemen, skis, wine glasses"
    singulars = "bus, box, vase, berry, cookie, tie, knife, shoe, fireman, ski, wine glass"
    assert ", ".join(map(singularize, plurals.split(", "))) == singulars


@pytest.mark.parametrize("name", ["bus", "grass", "jeans", "tennis", "glasses", "ramen"])
def test_singularize_keeps_name_with_plural_ending(name):
    assert singularize(name) == name


@pytest.mark.parametrize(
    ("word", "expected"),
    [("sitting", "sit"), ("riding", "ride"), ("carries", "carry"), ("skiing", "ski"), ("zorbling", None)],
)
def test_lemmatize_verb_returns_listed_lemma(word, expected):
    assert lemmatize_verb(word) == expected


def test_parse_imports_only_the_standard_library():
    code = "from sg_retrieval.parsing.parse import parse; print(parse('dog').graph.objects[0].name)"
    result = subprocess.run(
        [sys.executable, "-S", "-c", code], cwd=REPOSITORY, capture_output=True, text=True
    )
    assert result.stdout == "dog\n", result.stderr

"""A sentence with "or" expands to the same variants as its alternatives, parsed separately."""

import pytest

from sg_retrieval.models.open_vocabulary.variants import expand_alternatives
from sg_retrieval.parsing.formatting import format_graph
from sg_retrieval.parsing.parse import parse


def format_variants(text):
    return sorted(format_graph(variant.graph) for variant in expand_alternatives(parse(text).graph))


@pytest.mark.parametrize(
    ("text", "alternatives"),
    [
        ("at least two zebras or horses", "at least two zebras; at least two horses"),
        ("a cup on a saucer or a camera on a tripod", "a cup on a saucer; a camera on a tripod"),
        ("a man on a horse or a camel", "a man on a horse; a man on a camel"),
        ("a cat on a sofa or a bed, or a dog on a rug", "a cat on a sofa; a cat on a bed; a dog on a rug"),
        ("a dog on a sofa or a bed or in a park", "a dog on a sofa; a dog on a bed; a dog in a park"),
        ("a bird in a cage or a cat on a sofa or bed", "a bird in a cage; a cat on a sofa; a cat on a bed"),
        (
            "a cat or a dog on a sofa or a bed, or a bird",
            "a cat on a sofa; a cat on a bed; a dog on a sofa; a dog on a bed; a bird",
        ),
    ],
)
def test_variants_equal_separately_parsed_alternatives(text, alternatives):
    expected = sorted(format_graph(parse(alternative).graph) for alternative in alternatives.split("; "))
    assert format_variants(text) == expected


def test_parse_omits_nested_alternatives_that_exceed_object_limit():
    text = "a cat or dog or rabbit on a sofa or bed or chair or table, or a bird in a cage"
    # The 12 combinations of an animal and its furniture would need 24 objects.
    assert format_variants(text) == ["[bird] in [cage]", "[cat]", "[dog]", "[rabbit]"]
    (note,) = parse(text).notes
    assert "sofa, bed, chair, table" in note

from sg_retrieval.parsing.taxonomy import get_hyponyms, get_synonyms, is_scene_word, list_subtypes


def test_get_hyponyms_resolves_plurals_and_synonyms():
    assert get_hyponyms("people")[:2] == ("man", "woman")
    assert get_hyponyms("kids") == ("boy", "girl", "baby", "toddler")
    assert "polar bear" in get_hyponyms("bear")
    assert get_hyponyms("zebra") == ()


def test_get_synonyms_is_symmetric_and_excludes_the_name():
    assert get_synonyms("couch") == ("sofa", "settee")
    assert get_synonyms("sofas") == ("couch", "settee")
    assert get_synonyms("zebra") == ()


def test_is_scene_word_uses_the_head_noun():
    assert all(map(is_scene_word, ["sunset", "beaches", "city street", "living room"]))
    assert not any(map(is_scene_word, ["dog", "beach ball", "street sign"]))


def test_list_subtypes_has_each_hyponym_once():
    subtypes = list_subtypes()
    assert list(subtypes) == sorted(set(subtypes))
    assert {*get_hyponyms("vehicle"), *get_hyponyms("bear")} <= set(subtypes)
    assert "vehicle" not in subtypes

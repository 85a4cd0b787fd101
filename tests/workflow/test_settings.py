import tomllib
from pathlib import Path

import pytest
import yaml

from sg_retrieval.config.load import load_settings, restore_text_settings
from sg_retrieval.config.sweep import find_differences, read_sweep
from sg_retrieval.core.errors import InputError

ROOT = Path(__file__).parents[2]
CONFIG = ROOT / "config"


def test_load_settings_coerces_nested_override_and_keeps_siblings():
    base = load_settings(CONFIG, {"preset": "modern"})
    changed = load_settings(
        CONFIG, {"preset": "modern", "weights": {"long": {"clutter": "0"}, "learn": "false"}}
    )
    assert find_differences(base, changed) == {"weights.long.clutter": 0.0, "weights.learn": False}


@pytest.mark.parametrize(
    "overrides",
    [
        {"Preset": " Modern ", "INFERENCE": {"Beam Width": "7.0", "solver": "Max-Product"}},
        {"preset": "modern", "inference": {"beam-width": 7.0, "solver": "max product"}, "relations": None},
    ],
)
def test_load_settings_normalizes_case_and_spacing(overrides):
    normalized = {"preset": "modern", "inference": {"beam_width": 7, "solver": "max_product"}}
    path = {"dataset": "My Photos-2"}
    assert load_settings(CONFIG, overrides | path) == load_settings(CONFIG, normalized | path)
    assert load_settings(CONFIG, overrides | path).dataset == "My Photos-2"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"datset": "x"}, "Did you mean dataset?"),
        ({"beam_width": 3}, "Did you mean inference.beam_width?"),
        ({"relations": {"max_components": "0"}}, "relations.max_components is '0'"),
        ({"preset": "best"}, "classic, modern, paper"),
        ({"potentials": "open"}, "owlvit"),
        ({"training_datasets": ["extra"]}, "training_datasets needs an open vocabulary"),
        ({"pack": "a.h5", "scores": "b.npz"}, "Give each its own run"),
        ({"run_name": "../outside"}, "run_name is '../outside'"),
    ],
)
def test_load_settings_explains_invalid_setting(overrides, message):
    with pytest.raises(InputError) as error:
        load_settings(CONFIG, overrides)
    assert message in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_sweep_expands_lists_to_grid(tmp_path, encoding):
    path = tmp_path / "sweep.yaml"
    path.write_text(
        "variants:\r\n\r\n- {seed: [1, 2], inference: {beam_width: [3, 4]}}\r\n- seed: 9\r\n", encoding
    )
    grid = [{"seed": seed, "inference": {"beam_width": width}} for seed in (1, 2) for width in (3, 4)]
    assert read_sweep(path) == [(None, overrides) for overrides in [*grid, {"seed": 9}]]


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ({"Query Set": "other"}, "item 1 sets query_set"),
        ({"name": ["a", "b"]}, "the name of item 1"),
        ({"seed": []}, "item 1 has an empty list"),
        ({name: list(range(100)) for name in "abcde"}, "10,000,000,000 variants, and the limit is 2,000"),
    ],
)
def test_read_sweep_explains_invalid_variant(tmp_path, variant, message):
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump({"Variants": [variant]}))
    with pytest.raises(InputError, match=message):
        read_sweep(tmp_path / "sweep.yaml")


@pytest.mark.parametrize(("preset", "sweep"), [("classic", "study"), ("modern", "open")])
def test_default_sweep_variants_differ_from_base(preset, sweep):
    base = load_settings(CONFIG, {"preset": preset})
    for _, overrides in read_sweep(CONFIG / "sweeps" / f"{sweep}.yaml"):
        assert find_differences(base, load_settings(CONFIG, {"preset": preset, **overrides}))


def test_conda_environment_matches_package_dependencies():
    environment = yaml.safe_load((ROOT / "envs/sg-retrieval.yaml").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert environment["dependencies"][-1]["pip"] == project["dependencies"]


@pytest.mark.parametrize("text", ["2024_06", "010", "1.10", "2024-06-01", "no", "1:30"])
def test_restore_text_settings_keeps_paths_as_typed(tmp_path, text):
    (path := tmp_path / "config.yaml").write_text(
        f"preset: modern\nPhotos: {text}\ntraining_datasets:\n- {text}"
    )
    settings = load_settings(CONFIG, restore_text_settings(yaml.safe_load(path.read_text()), [path]))
    assert settings.photos == settings.training_datasets[0].path == text

import pytest


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"dataset": "2024_06"}, "2024_06: does not exist"),
        ({"inference": {"beam_widht": 3}}, "Did you mean inference.beam_width?"),
        ({"pack": "pack.h5"}, "pack.h5: pack names no such file"),
    ],
)
def test_invalid_setting_is_named(workflow, overrides, expected_message):
    assert expected_message in workflow.get_error(**overrides)


def test_missing_query_set_is_named(workflow):
    error = workflow.get_error("results/query_set.csv", query_set="absent.jsonl")
    assert "absent.jsonl: query_set names no such file" in error


def test_unavailable_model_is_named_with_remedy(workflow, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    assert "hf download timm/resnet18.a1_in1k" in workflow.get_error()


def test_truncated_photo_is_left_out_and_reported(workflow):
    path = workflow.directory / "data/photos/scene_0003.jpg"
    path.write_bytes(path.read_bytes()[:2000])
    workflow.run()
    assert workflow.read_scores().shape == (59, 59)
    assert "scene_0003.jpg" in (workflow.directory / "results/dataset.txt").read_text()

import re

import matplotlib
import numpy as np
import pandas as pd
import pytest

from sg_retrieval.core import store
from sg_retrieval.core.graph import SceneGraph, SceneObject
from sg_retrieval.evaluation.analyses import Finding, write_analysis
from sg_retrieval.evaluation.comparison import KeptRun, Variant, write_ablations, write_comparison
from sg_retrieval.evaluation.plots import create_figure
from sg_retrieval.evaluation.report import Section, write_report
from sg_retrieval.evaluation.scoring import rank_repeat, rank_small_gallery
from sg_retrieval.evaluation.table1 import write_table1
from sg_retrieval.evaluation.tables import escape_cell, format_latex, format_markdown

LABELS = {"source": "measured", "dataset": "shapes", "method": "modern", "training_photos": 9}


@pytest.fixture
def write_table(tmp_path):
    def write_formats(methods, include_published=False):
        csv, md, tex = (tmp_path / f"table1.{suffix}" for suffix in ("csv", "md", "tex"))
        write_table1(methods, include_published, csv, md, tex)
        return pd.read_csv(csv), md.read_text(), tex.read_text()

    return write_formats


@pytest.mark.parametrize("cell", ["=1+1", "+A1", "-2+3", "@sum", " =A1", "\tx"])
def test_escape_cell_quotes_formulas(cell):
    assert escape_cell(cell) == f"'{cell}"


@pytest.mark.parametrize("cell", ["t-shirt", "", "-3", -3.5, None])
def test_escape_cell_keeps_other_values(cell):
    assert escape_cell(cell) == cell


def test_markdown_and_latex_escape_user_text():
    cells = pd.DataFrame({"a_b": ["[a|<b>\n\\input{x}_5%"]})
    assert format_markdown(cells).splitlines()[2] == r"| \[a\|\<b\> \\input{x}\_5% |"
    assert r"a\_b \\" in format_latex(cells)
    assert r"{[}a\textbar{}\textless{}b\textgreater{} \textbackslash{}input\{x\}\_5\% \\" in format_latex(
        cells
    )


def test_table1_averages_repeats(write_table, write_hdf5):
    repeats = [write_hdf5("ranks", ranks=np.array(ranks), gallery=9) for ranks in ([1, 1], [1, 7])]
    table, markdown, latex = write_table([(LABELS, [repeats])])
    assert table.loc[0, ["gallery", "queries", "repeats", "recall_at_1"]].tolist() == [9, 2, 2, 75]
    assert table["recall_at_1_sd"][0] == pytest.approx(np.std([100, 50], ddof=1), rel=1e-5)
    assert "75.0 ± 35.4" in markdown
    assert r"75.0 $\pm$ 35.4" in latex


def test_table1_omits_samples_that_equal_the_population(write_table, write_hdf5):
    path = write_hdf5("ranks", ranks=np.array([1, 2]), gallery=2)
    table, markdown, _ = write_table([(LABELS, [[path], [path], [path] * 10])])
    assert table["repeats"].tolist() == [1]
    assert "±" not in markdown


def test_table1_marks_only_methods_with_a_note(write_table, write_hdf5):
    protocols = [[write_hdf5("ranks", ranks=np.array([1]), gallery=1)]]
    methods = [(LABELS | {"note": "Saw 100%."}, protocols), (LABELS | {"method": "baseline"}, protocols)]
    table, markdown, latex = write_table(methods, include_published=True)
    assert table["source"].tolist() == ["measured"] * 2 + ["published"] * 6
    assert table["note"].notna().tolist() == [True] + [False] * 7
    assert markdown.count("†") == 2
    assert "modern†" in markdown
    assert markdown.endswith("\n\n† Saw 100%.\n")
    assert r"\dag{} Saw 100\%." in latex


def test_small_gallery_ranks_a_seeded_uniform_sample(tmp_path, write_hdf5):
    scores = np.random.default_rng(0).normal(size=(30, 30))
    scores_path, samples = write_hdf5("scores", scores=scores), []
    for seed in [0, *range(40)]:
        rank_small_gallery(scores_path, 10, seed, tmp_path / "ranks.h5")
        stored = store.read_hdf5(tmp_path / "ranks.h5", "ranks")
        samples.append(photos := stored["photo_indices"].tolist())
        assert stored["gallery"] == len(set(photos)) == 10
        expected = [sum(scores[query, other] >= scores[query, query] for other in photos) for query in photos]
        assert stored["ranks"].tolist() == expected
    assert samples[0] == samples[1] != samples[2]
    # Each photo is expected in a third of the 40 samples, with a standard deviation of 3.
    counts = np.bincount(np.ravel(samples[1:]), minlength=30)
    assert 3 <= counts.min() <= counts.max() <= 24


def test_repeats_sample_distinct_queries(tmp_path, write_hdf5):
    ranks_path, samples = write_hdf5("ranks", ranks=np.arange(1, 31), gallery=30), []
    for repeat in (0, 0, 1):
        rank_repeat(ranks_path, repeat, 10, 0, tmp_path / "repeat.h5")
        samples.append(set(store.read_hdf5(tmp_path / "repeat.h5", "ranks")["ranks"]))
    assert samples[0] == samples[1] != samples[2]
    assert list(map(len, samples)) == [10, 10, 10]


def test_ablations_average_seeds_and_pair_only_equal_queries(tmp_path, write_hdf5, create_gallery):
    for name in ("dog", "cat"):
        create_gallery([SceneGraph((SceneObject(name),))] * 4).save(tmp_path / name)
    variants = [
        Variant(name, changes, str(tmp_path / dataset), write_hdf5("ranks", ranks=np.array(ranks)))
        for name, changes, dataset, ranks in [
            (None, {}, "dog", [1, 1, 1, 1]),
            (None, {"seed": 1}, "dog", [1, 1, 2, 2]),
            (None, {"beam_width": 1}, "dog", [1, 3, 3, 3]),
            ("cats", {"dataset": "cat"}, "cat", [1, 1, 1, 1]),
            (None, {"dataset": "cat", "beam_width": 1}, "cat", [1, 1, 1, 2]),
        ]
    ]
    variants.append(variants[0]._replace(changes={"unread": 1}))
    write_ablations(variants, *(str(tmp_path / f"out.{suffix}") for suffix in ("csv", "png", "pdf", "tex")))
    table = pd.read_csv(tmp_path / "out.csv")
    assert table["variant"].tolist() == [
        "base",
        "beam_width=1",
        "cats",
        "dataset=cat, beam_width=1",
        "unread=1",
    ]
    assert table["reference"].fillna("").tolist() == ["base", "base", "", "cats", "base"]
    assert table["note"].notna().tolist() == [False] * 4 + [True]
    np.testing.assert_allclose(
        table[["seeds", "recall_at_1", "recall_at_1_difference"]],
        [[2, 75, 0], [1, 25, -75], [1, 100, np.nan], [1, 75, -25], [1, 100, 0]],
    )
    # On the shared seed, the differences are 0, -100, -100 and -100, whose standard error is 25.
    assert "-75.0 (-124.0 to -26.0)" in (tmp_path / "out.tex").read_text()


def test_comparison_pairs_only_runs_with_equal_queries(tmp_path, write_hdf5):
    runs = []
    for name, settings, digest, diagonal in [
        ("a", {"seed": 0, "beam_width": 5}, "x", [1, 1, 1, 1]),
        ("b_2", {"seed": 0, "beam_width": 1, "boxes": 9}, "x", [1, 1, -1, -1]),
        ("c", {"seed": 0}, "y", [1, -1, -1, -1]),
    ]:
        ranks = np.where(np.array(diagonal) > 0, 1, 4)
        protocols = [[write_hdf5("ranks", ranks=ranks[:size], gallery=size)] for size in (1, 4)]
        paths = [str(tmp_path / f"{name}.{suffix}") for suffix in ("csv", "md", "tex")]
        write_table1([(LABELS, protocols), (LABELS | {"method": "baseline"}, protocols)], True, *paths)
        scores_path = write_hdf5("scores", scores=np.diag(diagonal), gallery_digest=digest)
        runs.append(KeptRun(name, settings, paths[0], scores_path))
    write_comparison(runs, *(str(tmp_path / f"out.{suffix}") for suffix in ("csv", "md", "tex")))
    table = pd.read_csv(tmp_path / "out.csv")
    assert table.columns[:3].tolist() == ["run_name", "beam_width", "dataset"]
    assert table["run_name"].tolist() == ["a", "a", "b_2", "b_2", "c", "c"]
    assert table["recall_at_1"].tolist() == [100, 100, 100, 50, 100, 25]
    (paired,) = table.dropna(subset="recall_at_1_difference").itertuples()
    assert (paired.run_name, paired.reference_run, paired.recall_at_1_difference) == ("b_2", "a", -50)
    assert r"b\_2 & beam\_width=1 & shapes" in (tmp_path / "out.tex").read_text()
    assert "-50.0 (-106.6 to +6.6)" in (tmp_path / "out.md").read_text()


def test_report_escapes_text_and_omits_empty_plots(tmp_path, write_table, write_hdf5):
    labels = LABELS | {"dataset": "<i>", "note": "A caveat.", "run_name": "007"}
    write_table([(labels, [[write_hdf5("ranks", ranks=np.array([1]), gallery=1)]])])
    sections = []
    for name, create_plot in (
        ("empty", lambda: None),
        ("plotted", lambda: create_figure(1, 1).subplots().figure),
    ):
        csv, png, pdf, txt = (str(tmp_path / f"{name}.{suffix}") for suffix in ("csv", "png", "pdf", "txt"))
        table = pd.DataFrame({"name": ["<b>"]})
        write_analysis(
            lambda table=table, plot=create_plot: Finding(table, plot(), "$<u>$"), csv, png, pdf, txt
        )
        sections.append(Section(name, name.title(), True, csv, png, txt))
    write_report(tmp_path / "table1.csv", txt, sections, "<s>", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(f"<{tag}>" not in page and f"&lt;{tag}&gt;" in page for tag in "ibus")
    assert "† A caveat." in page
    assert "Run name: 007<" in page
    assert page.count("<img") == page.count('<img alt="Plotted"') == 1
    assert re.findall('href="#(.*?)"', page) == re.findall('<h2 id="(.*?)"', page) != []
    assert matplotlib.rcParams["text.parse_math"], "the plot style is restored"

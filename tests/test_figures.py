"""The run fails when the reference itself departs from the documents' figures."""

from dataclasses import replace

import numpy as np
import pytest

import redkey
from redkey_impl.models import Transformer
from redkey_impl.objectives import masking
from redkey_reports.markdown import to_markdown
from redkey_reports.page import to_html
from redkey_spec.configs.presets import PRESETS


def failures():
    report = redkey.check(claims="figures")
    assert not report.ok
    return {r.claim.removeprefix("figures.") for r in report.results if r.verdict == "fail"}


def change_default(monkeypatch, function, keyword, value):
    monkeypatch.setitem(function.__kwdefaults__, keyword, value)


def test_another_rate_fails(monkeypatch):
    change_default(monkeypatch, masking.mask_tokens, "rate", 0.40)
    monkeypatch.setattr(masking.bert_count, "__defaults__", (0.40, None))
    assert failures() == {"mask_rate", "sentence"}


def test_another_split_fails(monkeypatch):
    for function in (masking.mask_tokens, masking.hide):
        change_default(monkeypatch, function, "split", (0.5, 0.3, 0.2))
    assert failures() == {"mask_split", "sentence"}


def test_another_vocabulary_fails(monkeypatch):
    bert = PRESETS["bert-base"]
    smaller = bert._replace(config=replace(bert.config, vocab_size=10_000))
    monkeypatch.setitem(PRESETS, "bert-base", smaller)
    assert failures() == {"bert_base"}


@pytest.mark.parametrize("diagonal", [-1, 1])
def test_another_diagonal_fails(monkeypatch, diagonal):
    visible = Transformer.visible

    def moved(model, stack, queries, keys, keep):
        return visible(model, stack, queries + diagonal, keys, keep)

    monkeypatch.setattr(Transformer, "visible", moved)
    assert failures() == {"gpt_grid", "t5_grids"}


@pytest.fixture(scope="module")
def figures():
    return redkey.check(claims="figures")


def test_every_preset_has_its_figure(figures):
    [parts] = next(r.evidence for r in figures.results if r.claim == "figures.presets")
    assert {"bert-base", *parts.measured} == set(PRESETS)


@pytest.mark.parametrize("show", [str, to_markdown, to_html])
def test_each_figure_is_shown_twice_before_any_result(figures, show):
    shown = show(figures).partition('id="claims"')[0].partition("<details>")[0]
    for figure in ("109,482,240", "[3,3], 9 pairs", "[4,4], 10 pairs", "[5,2], 10 pairs"):
        assert shown.count(figure) >= 2
    assert "15.0% (14." in shown


def test_the_figures_lead_the_summary_and_survive_saving(figures, tmp_path):
    figures.save(tmp_path / "run.json")
    text = str(redkey.Report.load(tmp_path / "run.json"))
    assert text == str(figures)
    assert text.startswith("The documents' figures")
    assert len(text.splitlines()) < 60
    assert max(map(len, text.splitlines())) <= 100


def test_a_model_of_ones_own_keeps_its_grid_for_the_page():
    vectors = np.random.default_rng(0).normal(size=(20, 4))
    model = redkey.Decoder(lambda ids: vectors[ids].cumsum(axis=1), vocab_size=20, max_length=6)
    report = redkey.check(model, claims="causal", profile="quick")
    assert "# #" not in str(report)
    assert "[4,4], 10 pairs" in report._repr_html_()

import math

import pytest

from redkey_reports.measurements import sections
from redkey_reports.page import to_html
from redkey_reports.panels import Span, intervals, without_pictures
from redkey_reports.report import Report


def test_speed_has_a_line_for_each_side(kept):
    pictures, numbers, _ = sections(kept)["benchmarks"]
    [chart] = pictures.charts
    lines = {side: [(p.x, p.y) for p in points] for side, points in chart.lines.items()}
    assert lines == {"redkey": [(16, 4000), (64, 16000)], "peer": [(16, 8000), (64, 32000)]}
    assert numbers.table.rows[0] == ("forward", "gpt2", 1, 16, 4000, 8000)


def test_power_counts_catches_and_lists_misses(kept):
    totals, missed, *_ = sections(kept)["power"]
    assert list(totals.figures.values()) == ["1 of 2", "0 of 1", "0 of 1"]
    assert [row[0] for row in missed.table.rows] == ["rare"]


def test_an_experiment_has_its_caption_and_its_scores(kept):
    heading, panel, _ = sections(kept)["lab"]
    assert (heading.title, heading.notes) == ("objectives", ["Equal compute."])
    rows = without_pictures(panel.table).rows
    assert rows == [("bert", 0.75, "0.625 to 0.875"), ("gpt", 0.5, "0.375 to 0.625")]
    assert "notes" not in sections(kept)


def test_scores_on_other_terms_stay_off_the_scale():
    seen = {"a": "the past", "leaky": "the target", "b": "the past"}
    lab = [{"design": name, "mean": 1.0, "task": "t", "evidence": seen[name]} for name in seen]
    heading, panel, _ = sections(Report(tables={"lab": lab}))["lab"]
    assert heading.notes == ["Task: t."]
    assert [(row[0], bool(row[2]), row[4]) for row in panel.table.rows] == [
        *[("a", True, "the past"), ("b", True, "the past")],
        ("leaky", False, "the target"),
    ]


def test_intervals_share_a_scale():
    assert intervals([(0, 1, 2, 4), (2, 3, math.inf), (0, math.nan, 1)]) == [
        Span(4, 27, 50, 96),
        Span(50, 73, 96),
        None,
    ]


@pytest.mark.parametrize(
    "name", ["benchmarks", "power", "lab", "curves", "notes", "changes", "new"]
)
def test_a_table_of_another_shape_is_still_shown(name):
    odd = {"length": 0, "seconds": "slow", "step": 1, "mean": math.nan, "extra": "still here"}
    assert "still here" in to_html(Report(tables={name: [odd, {}]}))

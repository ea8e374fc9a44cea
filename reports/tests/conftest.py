from pathlib import Path

import pytest

from redkey_reports.report import Report
from redkey_spec.evidence import Grid, Parts, Rate, Rows, Text
from redkey_spec.results import Result, Verdict


@pytest.fixture(scope="session")
def kept_file():
    """A run as format 1 stored it. It must open for good, so it is never written again."""
    return Path(__file__).with_name("format-1.json")


@pytest.fixture
def kept(kept_file):
    return Report.load(kept_file)


@pytest.fixture
def markup():
    """Text that means something in a page, Markdown, XML, a spreadsheet or a terminal."""
    return '=1+1 </kbd>"><img src=x> [red]|`*a*` ``` @me :smile: ]]> \x1b[2J\x00\u202e\ud800'


@pytest.fixture
def marked_up(markup):
    """A report with `markup` wherever users' words can get."""
    m = markup
    evidence = (
        *(Rows({m: [m]}), Grid([m], [m]), Parts({m: 1}, {m: 2}), Text(m)),
        Rate(m, 0.1, 0.2, 0.1, 0.3, 9, 0.5, 0.1, by=m, at=m),
    )
    point = {"experiment": m, "series": m, "step": 1, "mean": 1.0}
    return Report(
        results=tuple(
            Result(subject, m, verdict, m, (m,), evidence, m, m, expected)
            for subject, expected in [(m, ""), ("known", m)]
            for verdict in Verdict
        ),
        profile=m,
        versions={m: m},
        tables={m: [{m: m}], "curves": [point], "lab": [point], "notes": [{"table": m, "text": m}]},
    )

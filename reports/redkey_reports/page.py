"""A run as one HTML page that needs nothing else. The markup is in templates/."""

import base64
import hashlib
import html
import re
from collections import Counter
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from redkey_reports import charts, overview, roster, views, wording
from redkey_reports.addresses import address, addresses
from redkey_reports.comparisons import comparisons
from redkey_reports.earlier import is_earlier
from redkey_reports.matrix import matrices
from redkey_reports.measurements import sections
from redkey_reports.panels import Span
from redkey_reports.tables import grouped
from redkey_reports.targets import broken_claims, by_target, cause, ok_or_not
from redkey_spec.evidence import Gaps, Grid, Parts, Passage, Rows, Text
from redkey_spec.results import UNFINISHED, Result, Run, Verdict, few

# Beyond this many results, passes and skips are in the matrix alone, to keep the page quick.
MOST_CARDS = 3000
_MOST_DRAWN = 8  # subjects whose own grids are in the open; beyond that, each is in its result
# Names and tokens between backticks, once escaped. Other backticks may be a user's, and stay.
_CODE = re.compile(r"`(?! )([\w .,:=&;()[\]-]+)(?<! )`")

_INAPPLICABLE = "inapplicable"
# Each verdict has its own shape, so that none is told by colour alone.
SYMBOLS: dict[str, str] = {
    Verdict.FAIL: "✕",
    Verdict.ERROR: "!",
    Verdict.PASS: "✓",
    Verdict.VARIANT: "≈",
    Verdict.INCONCLUSIVE: "?",
    Verdict.SKIPPED: "·",
    _INAPPLICABLE: "/",
}


def to_html(run: Run) -> str:
    side_by_side = matrices(run.results)
    crowded = len(run.results) > MOST_CARDS
    in_matrix = {subject for matrix in side_by_side for subject in matrix.subjects}
    carded = [
        result
        for result in run.results
        if not (crowded and result.subject in in_matrix)
        or wording.label(result) not in (Verdict.PASS, Verdict.SKIPPED, wording.INAPPLICABLE)
    ]
    subjects = grouped(run.results, lambda result: result.subject)
    grids = {name: own for name in subjects if (own := overview.own_grids(subjects[name]))}
    rows = {name: row for name in subjects if (row := overview.decoded_row(subjects[name]))}
    script = files("redkey_reports").joinpath("templates/page.js").read_text(encoding="utf-8")
    template = environment().get_template("page.html")
    return template.render(
        run=run,
        subjects=subjects,
        targets=by_target(run),
        choices=_choices(run),
        counts=Counter(map(_kind, run.results)),
        figures=list(filter(overview.is_figure, run.results)),
        own_grids=grids if len(subjects) <= _MOST_DRAWN else {},
        decoded_rows=rows if len(subjects) <= _MOST_DRAWN else {},
        broken=grouped((r for r in carded if r.alarming), lambda result: result.claim),
        others=grouped((r for r in carded if not r.alarming), lambda result: result.subject),
        anchors=addresses(run.results),
        carded=set(map(id, carded)),
        left_out=len(run.results) - len(carded),
        matrices=side_by_side,
        sections=sections(run),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _choices(run: Run) -> dict[str, str]:
    """The subjects that the filter offers, with their targets. An unloaded target is its own."""
    targets = {name: name for name in run.unloaded} | {r.subject: r.target for r in run.results}
    return dict(sorted(targets.items()))


def _kind(result: Result) -> str:
    """The verdict by which a result is marked and filtered."""
    return result.verdict if result.applies else _INAPPLICABLE


def to_notebook(run: Run) -> str:
    return framed(to_html(run))


def framed(page: str) -> str:
    """A page in a frame, where its styles and the notebook's can't reach each other."""
    return (
        '<iframe title="redkey report" sandbox="allow-scripts" '
        'style="width:100%;height:40rem;border:0;resize:vertical" '
        f'srcdoc="{html.escape(page)}"></iframe>'
    )


@cache
def environment() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("redkey_reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(wording=wording, views=views, charts=charts, symbols=SYMBOLS)
    templates.globals.update(
        id=id, zip=zip, comparisons=comparisons, overview=overview, UNFINISHED=UNFINISHED
    )
    templates.globals.update(
        Gaps=Gaps, Grid=Grid, Parts=Parts, Passage=Passage, Rows=Rows, Text=Text
    )
    templates.globals.update(kind=_kind, is_earlier=is_earlier, address=address, roster=roster)
    templates.globals.update(cause=cause, broken_claims=broken_claims, ok_or_not=ok_or_not, few=few)
    templates.filters["name"] = wording.printable  # on one line, as the script compares names
    templates.filters["prose"] = _prose
    templates.tests["span"] = lambda value: isinstance(value, Span)
    templates.tests["earlier"] = is_earlier
    templates.tests["instance"] = isinstance
    return templates


def _prose(text: str) -> Markup:
    """A sentence, with its `names` set as code."""
    return Markup(_CODE.sub(r"<code>\1</code>", html.escape(_visible(text))))


def _visible(value: Any) -> Any:
    """Runs on all that a template prints, before it is escaped."""
    plain = isinstance(value, str) and not isinstance(value, Markup)
    return wording.printable(value, keep="\n\t") if plain else value

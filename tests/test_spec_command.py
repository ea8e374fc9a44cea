"""`redkey spec` lists the claims, and shows the rule of each that is asked for."""

import ast
import functools
import inspect

import pytest
from typer.testing import CliRunner

from redkey.cli import build
from redkey.cli.spec import as_markdown, as_text
from redkey_reports.rules import listing
from redkey_spec import relations
from redkey_spec.claim import Claim
from redkey_spec.claims import CLAIMS


def spec(*arguments):
    done = CliRunner().invoke(build(), ["spec", *arguments], catch_exceptions=False)
    assert done.exit_code == 0
    return done.stdout


def test_a_claim_shows_its_rule_and_what_the_result_means():
    shown = spec("causal.no_future")
    prose = " ".join(shown.split())
    assert "    def no_future(" in shown
    assert "return Unmoved(" in shown
    assert "@claim" not in shown
    assert shown.count(CLAIMS["causal.no_future"].statement) == 1
    assert "batch.independent" in shown  # which it consults
    assert inspect.getdoc(relations.Unmoved)[1:30] in prose
    assert "`others`" in prose
    assert "`others`" not in spec("causal.no_length")


def test_a_rule_names_the_rule_that_it_calls_and_shows_its_clauses():
    assert "generation.greedy" in spec("generation.batch")
    assert "def reads_its_cache(" in spec("cache.steps")


@pytest.mark.parametrize("form", [[], ["--markdown"]])
def test_the_whole_list_has_no_code_and_a_topic_or_a_pattern_has(form):
    everything = spec(*form)
    assert all(claim_id in everything for claim_id in CLAIMS)
    assert "def " not in everything
    assert spec("cache", *form) == spec("cache.*", *form)
    rules = sum(1 + len(claim.clauses) for claim in CLAIMS.select(["cache"]))
    assert spec("cache", *form).count("def ") == rules


def test_every_rule_is_shown_whole_and_every_relation_in_it_is_explained():
    names = [n for n, v in vars(relations).items() if inspect.getmodule(v) is relations]
    for claim in CLAIMS.values():
        shown = listing(claim)
        docstring, *body = ast.parse(inspect.getsource(claim.rule)).body[0].body
        assert ast.unparse(ast.parse(shown.code).body[0].body) == ast.unparse(body or docstring)
        for name in filter(lambda name: f" {name}(" in shown.code, names):
            assert any(note.startswith(f"`{name}(") for note in shown.notes), claim.id


def test_only_the_statement_is_cut_from_a_docstring():
    def rule(subject):
        """It is bounded.

        As in ```the course```.
        """
        assert subject

    assert listing(Claim("course.a", "It is bounded.", rule)).code == (
        "def rule(subject):\n    # As in ```the course```.\n    assert subject"
    )
    other = Claim("course.a", "Another statement.", rule)
    assert '"""It is bounded.' in listing(other).code
    assert "\n````py\ndef rule" in as_markdown([other], rules=True)


def typed_at_a_prompt():
    namespace = {}
    exec("def rule(subject):\n    assert subject", namespace)
    return namespace["rule"]


@pytest.mark.parametrize("rule", [typed_at_a_prompt(), len, functools.partial(len), lambda x: x])
@pytest.mark.parametrize("write", [as_text, as_markdown])
def test_a_rule_without_source_still_shows_its_statement(rule, write):
    shown = write([Claim("course.bounded", "No logit exceeds 50.", rule)], rules=True)
    assert "No logit exceeds 50." in shown
    assert "def " not in shown
    assert "Source:" not in shown

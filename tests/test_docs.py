"""The manual's examples run, its links lead somewhere, and its generated page is current."""

import re
import shlex
import textwrap
from pathlib import Path

import pytest
import typer

from redkey.cli import build
from redkey.cli.spec import as_markdown
from redkey_spec.claims import CLAIMS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PEERS = r"\b(torch|transformers|jax|onnx|tokenizers)\b"


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def needs_peer(code):
    return re.search(rf"(import|from) {PEERS}|redkey\.reference(_server)?\(", code)


def distinct_examples():
    """Those of today's pages, and those of each release that have changed since."""
    names = {examples(page): page.name for page in PAGES}
    for path in sorted(ROOT.glob("tests/releases/*/docs/*.py.txt")):
        names.setdefault(path.read_text(), f"{path.parents[1].name} {path.stem}")
    return [
        pytest.param(code, id=name, marks=[pytest.mark.peer] if needs_peer(code) else [])
        for code, name in names.items()
        if code
    ]


@pytest.mark.slow
@pytest.mark.parametrize("code", distinct_examples())
def test_the_examples_run(code, shell, tmp_path):
    if needs_peer(code):
        pytest.importorskip("transformers")
    (tmp_path / "example.py").write_text(code)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    done = shell("example")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_claims_page_is_current():
    assert (ROOT / "docs/claims.md").read_text() == as_markdown(CLAIMS.select()) + "\n", (
        "Run `make docs`."
    )


@pytest.mark.peer
def test_the_readme_shows_what_its_example_prints(shell, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    assert shell("redkey", "check", "examples/gpt.py:subject").returncode == 0
    done = shell("redkey", "check", "examples/gpt.py:off_by_one")
    assert done.returncode == 1
    failure, *_, verdict = done.stdout[done.stdout.index("FAIL") :].split("\n\n")
    assert f"{failure}\n\n{verdict}" in PAGES[0].read_text()


def test_the_readme_shows_lines_of_the_figures(shell):
    shown = re.search(r"```text\n(The documents' figures.*?)```", PAGES[0].read_text(), re.S)[1]
    printed = shell("redkey", "check", "--claim", "figures").stdout
    assert set(shown.splitlines()) <= set(printed.splitlines())


def blocks(page, language):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text(), re.M | re.S)
    return list(map(textwrap.dedent, found))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_parse(page):
    """Most name the reader's own files. Tests of each subject run their like."""
    commands = typer.main.get_command(build()).commands
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if (words := shlex.split(line, comments=True))[0] == "redkey":
            commands[words[1]].make_context(words[1], words[2:])


@pytest.mark.slow
def test_the_contributors_examples_run(shell, tmp_path):
    """They import what is not public, so their page leaves the imports out."""
    assert [page.name for page in PAGES if blocks(page, "py")] == ["architecture.md"]
    no_future, rule, property = blocks(ROOT / "docs/architecture.md", "py")
    parts = [
        "import redkey",
        "from redkey_spec.claims.batch import *",
        "from redkey_properties.models.causal import *",
        "from redkey_properties.models.batch import *",
        *(no_future, rule, "batch.any_order = any_order", property),
        'assert redkey.check(claims=["batch.any_order", "causal.no_future"], profile="quick").ok',
    ]
    (tmp_path / "example.py").write_text("\n".join(parts))
    done = shell("example")
    assert done.returncode == 0, done.stderr

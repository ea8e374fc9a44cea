"""Where own claims live, and which subjects they reach."""

import gc
import re
import shlex
import sys
from pathlib import Path

import pytest

import redkey
from redkey.api.request import Request
from redkey.own import claims
from redkey.targets import plugins
from redkey_spec.errors import Caution


def claim(id="course.mine", body="assert subject.name == 'good'"):
    return f"""
import redkey
@redkey.claim({id!r}, "It is so.", applies_to=redkey.Decoder, source="Week 4")
def rule(subject):
    {body}
"""


@pytest.fixture(autouse=True)
def _in_a_process_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(claims, "_DEFINED", [{}])
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    plugins._load_installed.cache_clear()
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def run(*targets, plugins=(), chosen="course.*", expect=None):
    candidates, unloaded = Request.of(0, "quick", chosen, expect, plugins=plugins).load(targets)
    assert not unloaded
    return [result for each in candidates for result in each.results()]


def verdicts(results):
    return [(result.subject, result.claim, result.verdict) for result in results]


@pytest.mark.parametrize(
    "code",
    [
        claim(),
        "import neighbour",
        f"def build(good=good):\n    exec({claim()!r}, {{}})\n    return good\ngood = build",
    ],
)
def test_a_target_s_claim_is_its_own_and_leaves_nothing_behind(project, code):
    Path("neighbour.py").write_text(claim())
    project(code, "a.py")
    project()
    for _ in range(2):
        assert verdicts(run("a.py:good", "model.py:leaky")) == [("good", "course.mine", "pass")]
    with pytest.raises(redkey.UsageError, match="course"):
        run("model.py:good")


def test_a_target_s_claim_is_freed(project):
    project(claim("course.freed"))
    assert redkey.check("model.py:good", claims="course").ok
    gc.collect()
    assert not [
        x for x in gc.get_objects() if type(x) is claims.OwnClaim and x.id == "course.freed"
    ]


def test_two_targets_may_each_use_an_id(project):
    project(claim(), "a.py")
    project(claim(body="assert subject.name == 'nobody'"), "b.py")
    assert [r.verdict for r in run("a.py:good", "b.py:good")] == ["pass", "fail"]


@pytest.mark.parametrize("plugin", ["course.py", "course", "model.py"])
def test_a_plugin_reaches_every_subject_even_if_a_target_imports_it_too(project, plugin):
    Path("course.py").write_text(claim())
    project("import course")
    project(name="other.py")
    results = run("model.py:good", "other.py:leaky", plugins=[plugin, plugin])
    assert [result.verdict for result in results] == ["pass", "fail"]
    assert results[1].again.endswith(f"--profile quick --plugin {plugin}")


def test_in_the_library_importing_a_plugin_is_enough(project, monkeypatch):
    Path("course.py").write_text(claim())
    monkeypatch.syspath_prepend(Path.cwd())
    __import__("course")
    project()
    (result,) = redkey.check("model.py:leaky", claims="course").results
    assert (result.verdict, result.again[-18:]) == ("fail", "--plugin course.py")
    assert run("model.py:good", plugins=["course"])  # it brings nothing new, but is not empty


def test_a_library_that_a_target_imports_keeps_its_claims(project):
    Path("site-packages").mkdir()
    Path("site-packages/course.py").write_text(claim())
    sys.path.append(str(Path("site-packages").resolve()))
    project("import course")
    for _ in range(2):
        (result,) = run("model.py:good")
        assert result.again.endswith("--plugin course")


@pytest.mark.parametrize(
    ("plugin", "code", "words"),
    [
        ("course.py", "import redkey", r"course\.py"),
        ("course.py", "1 / 0", r"(?s)course\.py.*ZeroDivisionError.*line 1"),
        ("course.py", "exit(0)", "SystemExit"),
        ("course.py", claim() + claim(), r"course\.mine"),
        ("course.py", claim("causal.no_future"), r"causal\.no_future"),
        ("missing.py", "", r"missing\.py"),
        ("missing", "", "missing"),
        ("", "", "empty"),
    ],
)
def test_a_plugin_that_brings_no_claim_is_wrong_use(project, plugin, code, words):
    Path("course.py").write_text(code)
    project()
    with pytest.raises(redkey.UsageError, match=words):
        run("model.py:good", plugins=[plugin], chosen="causal")


def test_a_target_cannot_take_a_plugin_s_id(project):
    Path("course.py").write_text(claim())
    project(claim())
    with pytest.raises(redkey.UsageError, match=r"course\.mine.*course\.py"):
        run("model.py:good", plugins=["course.py"])


def install(value, code):
    Path("site/course-1.dist-info").mkdir(parents=True)
    Path("site/course-1.dist-info/METADATA").write_text("Name: course\nVersion: 1\n")
    Path("site/course-1.dist-info/entry_points.txt").write_text(f"[redkey]\ncourse = {value}\n")
    Path("site/course.py").write_text(code)
    sys.path.append(str(Path("site").resolve()))


@pytest.mark.parametrize(
    ("value", "code"),
    [("course", claim()), ("course:define", "def define():" + claim().replace("\n", "\n    "))],
)
def test_an_entry_point_needs_no_naming(project, value, code):
    install(value, code)
    project()
    for _ in range(2):
        (result,) = run("model.py:leaky")
        assert result.verdict == "fail"
        assert result.again.endswith("--claim course.mine --seed 0 --profile quick")


def test_an_entry_point_that_cannot_be_imported_is_wrong_use(toy_code):
    install("course", "import not_installed")
    with pytest.raises(redkey.UsageError, match=r"course.*ModuleNotFoundError"):
        redkey.check(toy_code["good"])


def test_known_failures_may_name_a_target_s_claims_and_again_keeps_them_valid(project):
    project(claim(), "a.py")
    project(name="b.py")
    Path("known.txt").write_text("course: not yet")
    chosen = ["course", "output.shape"]
    _, own, other = run("a.py:leaky", "b.py:good", chosen=chosen, expect="known.txt")
    assert (own.verdict, own.expected) == ("fail", "not yet")
    assert other.again.startswith("redkey check a.py:leaky b.py:good --claim")
    Path("known.txt").write_text("\ncourse.mien: not yet")
    with pytest.raises(redkey.UsageError, match=r"line 2: .*course\.mine"):
        run("a.py:leaky", expect="known.txt")


def test_a_mistyped_claim_is_refused_before_a_download(monkeypatch):
    monkeypatch.setattr(
        "redkey.targets.loading.Loader.load", lambda *_: pytest.fail("It was loaded.")
    )
    with pytest.raises(redkey.UsageError, match="casual"):
        redkey.check("hf:gpt2", claims="casual")


@pytest.mark.filterwarnings("error")
def test_a_conftest_that_was_not_loaded_is_warned_of(project):
    Path("conftest.py").write_text(claim())
    project()
    with pytest.warns(Caution, match=r"conftest\.py"):
        run("model.py:good", chosen="output.shape")
    assert run("model.py:good", plugins=["conftest.py"])


def test_a_claim_that_appears_only_during_a_call_is_warned_of(project):
    Path("lazy.py").write_text(claim())
    project("late = decoder(lambda ids: __import__('lazy') and toy(ids))")
    with pytest.warns(Caution, match=r"course\.mine"):
        run("model.py:late", chosen="output.shape")
    assert not claims.in_force()


@pytest.mark.slow
def test_a_hang_or_a_crash_is_a_verdict_and_the_next_worker_has_the_claims(project, shell):
    Path("course.py").write_text(
        claim("course.hangs", "while True: subject.forward([[1]])") + claim()
    )
    project(claim("course.crashes", "import os; os.abort()"))
    options = "--plugin", "course.py", "--claim", "course.*", "--timeout", 2, "--json", "run.json"
    done = shell("redkey", "check", "model.py:good", *options)
    assert done.returncode == 1, done.stderr
    results = redkey.Report.load("run.json").results
    assert [(r.claim, r.verdict, r.statement, r.source) for r in results] == [
        ("course.hangs", "error", "It is so.", "Week 4"),
        ("course.mine", "pass", "It is so.", "Week 4"),
        ("course.crashes", "error", "It is so.", "Week 4"),
    ]
    assert "course.py" in results[0].evidence[0].text.splitlines()[-1]
    assert "model.py" in results[2].evidence[0].text.splitlines()[-1]


@pytest.mark.slow
def test_again_repeats_a_failure_and_no_folder_is_left(project, shell):
    body = "@given(st.text())\n    def holds(text): assert len(text) < 3\n    holds()"
    Path("course.py").write_text(
        "from hypothesis import given, strategies as st" + claim(body=body)
    )
    project()
    options = "--plugin", "course.py", "--claim", "course.*", "--seed", 5, "--json", "run.json"
    shell("redkey", "check", "model.py:good", *options)
    (failure,) = redkey.Report.load("run.json").results
    assert (failure.verdict, failure.message) == ("fail", "def holds(text): assert len(text) < 3")
    shell(*shlex.split(failure.again), "--json", "again.json")
    assert redkey.Report.load("again.json").results == (failure,)
    assert not Path(".hypothesis").exists()
    assert "Week 4" in shell("redkey", "spec", "course", "--plugin", "course.py").stdout


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "1"])
def test_pytest_tries_claims_from_every_place(project, shell, workers):
    Path("conftest.py").write_text(claim("course.conftest"))
    Path("plugin.py").write_text(claim("course.plugin"))
    project(claim("course.target"))
    tests = "test_model = redkey.tests(good, claims='course')"
    project(claim("course.above") + tests + claim("course.below"), "test_mine.py")
    options = "--redkey-plugin=plugin.py", "--redkey-claim=course.*", "-rA", "-n", workers
    shown = shell("pytest", "test_mine.py", "--redkey=model.py:leaky", *options).stdout
    for name in ("conftest", "plugin", "target"):
        assert f"FAILED leaky::course.{name}" in shown
    for name in ("conftest", "plugin"):
        assert f"PASSED test_mine.py::test_model[good-course.{name}]" in shown
    assert "--plugin conftest.py --plugin plugin.py\n" in shown
    assert re.search(r"course\.below .* good", shown)
    assert re.search(r"course\.above .* leaky", shown)


@pytest.mark.slow
def test_pytest_refuses_a_plugin_that_cannot_be_loaded(shell):
    done = shell("pytest", "--redkey-plugin=missing.py", "-n", 1)
    assert done.returncode == 2
    assert "missing.py" in done.stdout + done.stderr

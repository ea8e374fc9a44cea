"""Each target is judged as itself, under a name of its own."""

import json
import os
import py_compile
import shlex
import sys
from pathlib import Path
from types import ModuleType

import pytest

import redkey
from redkey_spec.errors import Caution

MODEL = """
import numpy as np
TABLE = np.random.default_rng(0).normal(size=(20, 8))
def forward(ids):
    return np.tanh(np.tri(ids.shape[1], k={ahead}) @ TABLE[ids] / 4)
"""
CHECK = """
import redkey
{at_import}
def forward(ids):
    {at_call}
    return model.forward(ids)
subject = redkey.Decoder(forward, vocab_size=20, max_length=8)
"""
ADDS_PATH = "import os, sys; sys.path.insert(0, os.path.dirname(__file__) + '/src')\n"
# Where the model lies, and how the target imports it: at once, or when it is called.
LAYOUTS = {
    "neighbour": (["model.py"], "import model", "pass"),
    "lazy": (["model.py"], "", "import model"),
    "package": (["model/__init__.py"], "import model", "pass"),
    "lazy submodule": (["model/a.py", "model/__init__.py"], "", "from model import a as model"),
    "namespace": (["model/a.py"], "from model import a as model", "pass"),
    "added path": (["src/model.py"], ADDS_PATH + "import model", "pass"),
    "lazy added path": (["src/model.py"], ADDS_PATH, "import model"),
}
QUICK = {"claims": "causal.no_future", "profile": "quick"}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(folder, ahead, layout="neighbour"):
    files, at_import, at_call = LAYOUTS[layout]
    for name in files:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(MODEL.format(ahead=ahead) if name == files[0] else "")
    Path(folder, "check.py").write_text(CHECK.format(at_import=at_import, at_call=at_call))


def verdicts(*targets):
    return [result.verdict for result in redkey.check(*targets, **QUICK).results]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_folders_share_no_module_with_each_other_or_the_caller(layout, monkeypatch):
    write("right", 0, layout)
    write("leaky", 1, layout)
    write("mine", 1)
    mine = ModuleType("model")
    monkeypatch.setitem(sys.modules, "model", mine)
    monkeypatch.syspath_prepend("mine")
    path = list(sys.path)
    assert verdicts("right/check.py", "leaky/check.py") == ["pass", "fail"]
    assert sys.modules["model"] is mine
    assert sys.path == path
    assert not {"check", "model.a"} & set(sys.modules)


def test_a_module_target_is_found_from_the_working_folder(tmp_path, monkeypatch):
    for folder, ahead, verdict in (("leaky", 1, "fail"), ("right", 0, "pass")):
        write(folder, ahead, "lazy")
        monkeypatch.chdir(folder)
        Path("package").mkdir()
        Path("check.py").rename("package/check.py")
        assert verdicts("package.check:subject") == [verdict]
        monkeypatch.chdir(tmp_path)


def test_an_edit_is_seen_though_the_bytecode_looks_current():
    write("one", 0)
    py_compile.compile("one/model.py")
    before = Path("one/model.py").stat()
    assert verdicts(Path("one/check.py")) == ["pass"]
    write("one", 1)
    os.utime("one/model.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert verdicts("one/check.py") == ["fail"]


@pytest.mark.parametrize("home", ["venv/site-packages", "vendor"])
def test_a_library_in_the_target_s_folder_is_imported_once(project, home, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path(home, "counted-1.dist-info").mkdir(parents=True)
    Path(home, "counted-1.dist-info/RECORD").write_text("counted.py,,\n")
    Path(home, "counted.py").write_text("users = []")
    project(f"import sys; sys.path.append({home!r}); import counted; counted.users.append(1)")
    assert verdicts("model.py:good") == verdicts("model.py:good") == ["pass"]
    assert sys.modules.pop("counted").users == [1, 1]


def test_a_target_may_change_folder_and_bear_a_library_s_name(project, tmp_path):
    project("import json, os; json.dumps(os.chdir('/'))", "json.py")
    project()
    assert verdicts("json.py:good", "model.py:leaky") == ["pass", "fail"]
    assert sys.modules["json"] is json
    assert Path.cwd() == tmp_path


UNNAMED = """
del good, leaky
first, second = (decoder(lambda ids: toy(ids) + toy(ids)[:, -1:]) for _ in range(2))
both = [second, decoder(first.forward)]
gpt = [decoder(first.forward, name="gpt")]
"""


@pytest.mark.filterwarnings("ignore::redkey_spec.errors.Caution")
def test_subjects_are_named_after_their_variables(project):
    project(UNNAMED, "a.py")
    project(UNNAMED, "b.py")
    report = redkey.check("a.py", "b.py:both", "a.py:gpt", "b.py:gpt", claims="output.shape")
    assert [result.subject for result in report.results] == [
        *("a.py:first", "a.py:second", "b.py:second", "b.py:both[1]"),
        *("gpt (a.py:gpt)", "gpt (b.py:gpt)"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("targets", "heading", "excused"),
    [
        ("a.py", "a.py", 0),
        ("a.py", "a.py #2", 1),
        ("a.py", "second", 1),
        ("a.py:first b.py:first", "b.py:first", 1),
        ("a.py:both", "a.py:both #2", 1),
        ("a.py:both", "a.py:both[1]", 1),
        ("a.py:gpt b.py:gpt", "gpt", 0),
        ("a.py:gpt b.py:gpt", "gpt #2", 1),
        ("a.py:gpt b.py:gpt", "gpt (b.py:gpt)", 1),
    ],
)
def test_a_heading_excuses_one_subject_and_again_repeats_that(project, targets, heading, excused):
    project(UNNAMED, "a.py")
    project(UNNAMED, "b.py")
    Path("known.txt").write_text(f"[{heading}]\ncausal.no_future: being fixed")
    results = redkey.check(*targets.split(), expect="known.txt", **QUICK).results
    assert [index for index, result in enumerate(results) if result.expected] == [excused]
    assert "--expect known.txt" in results[excused].again
    words = shlex.split(results[excused].again)
    again = redkey.check(*words[2 : words.index("--claim")], expect="known.txt", **QUICK)
    assert [r.again for r in again.results if r.expected] == [results[excused].again]


def test_a_heading_that_fits_two_subjects_excuses_neither(project):
    project(UNNAMED, "a.py")
    project(UNNAMED, "b.py")
    Path("known.txt").write_text("[first]\ncausal.no_future: being fixed")
    with pytest.warns(Caution, match=r"\[first\]"):
        report = redkey.check("a.py:first", "b.py:first", expect="known.txt", **QUICK)
    assert [result.alarming for result in report.results] == [True, True]


def test_the_library_refuses_a_target_that_is_empty_or_cannot_be_loaded(project):
    project()
    project("decoder(toy, eos=3)", "bad.py")
    for target, message in (("", "empty"), (" \t", "empty"), ("bad.py", "bad.py")):
        with pytest.raises(redkey.UsageError, match=message):
            redkey.check("model.py:good", target)


@pytest.mark.slow
def test_the_other_targets_run_when_some_cannot_be_loaded(project, shell):
    project()
    troubles = {"raises.py": "1 / 0", "exits.py": "exit(0)", "dies.py": "import os; os.abort()"}
    for name, code in troubles.items():
        project(code, name)
    Path("known.txt").write_text("[leaky]\ncausal: of the first\n[leaky #2]\ncache: of the second")
    targets = [*troubles, "model.py:leaky"]
    options = "--claim", "causal.no_future", "--expect", "known.txt", "--report", "out"
    done = shell("redkey", "check", *targets, *options)
    assert done.returncode == 2
    assert all(name in done.stderr for name in troubles)
    run = redkey.Report.load("out")
    assert set(run.unloaded) == set(troubles)
    assert [(result.subject, result.alarming) for result in run.results] == [("leaky", True)]
    assert Path("out/junit.xml").read_text().count("<error ") == 3


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "1"])
def test_pytest_runs_the_other_targets_too(project, shell, workers):
    project()
    options = "--redkey-claim=causal.no_future", "-n", workers
    done = shell("pytest", "--redkey=model.py:nope", "--redkey=model.py:good", *options)
    assert done.returncode == 2
    assert "'nope'" in done.stdout
    assert "1 failed, 1 passed" in done.stdout
    done = shell("pytest", "--redkey=", *options)
    assert done.returncode == 2
    assert "Traceback" not in done.stdout + done.stderr


RANDOM_WEIGHTS = """
import random
import numpy as np
import redkey

{weights}
subject = redkey.Decoder(lambda ids: table[ids[:, ::-1]], vocab_size=20, max_length=8)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "weights",
    [
        "table = np.random.rand(20, 8) + random.random()",
        pytest.param("import torch; table = torch.rand(20, 8).numpy()", marks=pytest.mark.peer),
    ],
)
def test_random_weights_follow_the_seed(shell, tmp_path, weights):
    if "torch" in weights:
        pytest.importorskip("torch")
    record = "\nopen('drawn', 'a').write(f'{table.sum()}\\n')"
    for name in ("a.py", "b.py"):  # the first imports torch, and the second finds it imported
        (tmp_path / name).write_text(RANDOM_WEIGHTS.format(weights=weights + record))
    shell("redkey", "check", "a.py", "b.py", "--claim", "output.shape", "--jobs", "1")
    shell("redkey", "check", "a.py", "--claim", "output.shape", "--seed", "-1")
    first, second, other_seed = (tmp_path / "drawn").read_text().split()
    assert first == second != other_seed


@pytest.mark.parametrize("where", [".", "site-packages"], ids=["beside it", "installed"])
@pytest.mark.parametrize("what", ["good", "good as subject", "*"])
def test_a_file_that_only_imports_subjects_is_refused(project, tmp_path, monkeypatch, where, what):
    (tmp_path / where).mkdir(exist_ok=True)
    monkeypatch.syspath_prepend(tmp_path / where)
    project(name=f"{where}/starter.py")
    folder = project("from starter import good as example", "own.py")
    (folder / "none.py").write_text(f"from starter import {what}\nclass Unwrapped: pass")
    try:
        with pytest.raises(redkey.UsageError, match=r"none\.py"):
            redkey.check(folder / "none.py", claims="output.shape")
        named = f"{folder}/none.py:{'subject' if 'subject' in what else 'good'}"
        assert len(redkey.check(folder / "own.py", named, claims="output.shape").results) == 4
    finally:
        sys.modules.pop("starter", None)


@pytest.mark.peer
def test_torch_is_not_left_seeded_by_a_target_that_imported_it(shell, project):
    pytest.importorskip("torch")
    folder = project("import torch; assert torch.initial_seed() == 7")
    (folder / "script.py").write_text(
        "import redkey; redkey.check('model.py:good', seed=7, claims='output.shape')\n"
        "import torch; assert torch.initial_seed() != 7"
    )
    done = shell("script")
    assert done.returncode == 0, done.stderr

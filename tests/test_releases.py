"""What a release documented still works. test_docs.py runs its pages' Python blocks."""

import inspect
import re
import shlex
import shutil
import tomllib
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path

import pytest
import typer

import redkey
from redkey.cli import build
from redkey_spec.claims import CLAIMS

ROOT = Path(__file__).parents[1]
RELEASES = sorted(path.parent for path in ROOT.glob("tests/releases/*/interface.toml"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)

# Other tests check these subjects in today's examples/. So a release's command to check one runs
# only once one of these files differs from the release's.
CHECKED_TODAY = {
    "gpt.py:subject": ["gpt.py"],  # test_docs.py
    "gpt.py:off_by_one": ["gpt.py"],
    "torch_module.py": ["torch_module.py"],  # test_frameworks.py
    "jax_gpt.py": ["jax_gpt.py"],
    "bert_port.py:subject": ["bert_port.py"],  # test_ports.py
    "training_data.py:good": ["training_data.py"],  # test_data_subjects.py
    "javascript/model.js": ["javascript/model.js", "javascript/serve.js"],  # test_process.py
}

# Words of a released command that must now be written otherwise, as CHANGELOG.md says.
UPGRADED = {"check model.py --json": "check model.py:subject --json"}  # it only imports its subject


def frozen(release, name):
    return tomllib.loads((release / f"{name}.toml").read_text())


def commands():
    return typer.main.get_command(build()).commands


def test_the_first_release_is_kept():
    assert RELEASES[0].name == "0.1.0"


@each_release
def test_released_names_remain(release):
    interface = frozen(release, "interface")
    assert set(interface["names"].split()) <= set(redkey.__all__)
    assert set(interface["claims"].split()) <= set(CLAIMS)
    assert set(interface["verdicts"].split()) <= set(map(str, redkey.Verdict))


@each_release
def test_released_flags_remain(release, pytestconfig):
    interface, today = frozen(release, "interface"), commands()
    for name, flags in interface["flags"].items():
        assert set(flags.split()) <= {flag for each in today[name].params for flag in each.opts}
    for option in interface["pytest_options"].split():
        pytestconfig.getoption(option)  # raises if there is none


@each_release
def test_released_calls_still_bind(release):
    for name, released in frozen(release, "interface")["parameters"].items():
        today = inspect.signature(attrgetter(name)(redkey))
        unnamed, _, named = released.rpartition("/")
        positional = re.findall(r"\w+", released.partition("*")[0])
        required = re.findall(r"\w+\b(?!=)", named)

        assert set(re.findall(r"\w+", named)) <= set(today.parameters), name
        assert list(today.bind_partial(*positional).arguments) == positional, name
        today.bind(*unnamed.split(), **dict.fromkeys(required))  # raises if more is required now
        if "**" in released:
            today.bind_partial(any_keyword=None)


@each_release
def test_documented_commands_still_parse(release):
    documented, today = frozen(release, "commands"), commands()
    for command in documented["parsed"] + [run["command"] for run in documented["run"]]:
        program, name, *arguments = shlex.split(command)
        if program == "redkey":
            today[name].make_context(name, arguments)  # raises on an unknown or malformed option


def is_checked_today(command, files):
    example = shlex.split(command)[-1].partition("examples/")[2]
    paths = [f"examples/{name}" for name in CHECKED_TODAY.get(example, [])]
    return bool(paths) and all(files[path] == (ROOT / path).read_text() for path in paths)


def documented_runs():
    runs = []
    for release in RELEASES:
        documented = frozen(release, "commands")
        files = documented["files"] | {
            str(path.relative_to(release).with_suffix("")): path.read_text()
            for path in sorted(release.rglob("*.txt"))
        }
        for run in documented["run"]:
            if not is_checked_today(run["command"], files):
                marks = [pytest.mark.peer] if run.keys() & {"needs", "program"} else []
                case = pytest.param(run, files, id=f"{release.name} {run['command']}", marks=marks)
                runs.append(case)
    return runs


@pytest.mark.slow
@pytest.mark.parametrize(("run", "files"), documented_runs())
def test_documented_commands_end_as_they_did(run, files, shell, tmp_path, monkeypatch):
    if "needs" in run and not find_spec(run["needs"]):
        pytest.skip(f"needs {run['needs']}")
    if "program" in run and not shutil.which(run["program"]):
        pytest.skip(f"needs {run['program']}")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for variable, value in run.get("environment", {}).items():
        monkeypatch.setenv(variable, value)
    command = run["command"]
    for then, now in UPGRADED.items():
        command = command.replace(then, now)
    done = shell(*shlex.split(command))
    assert done.returncode == run["status"], done.stdout + done.stderr
    assert "Traceback" not in done.stderr  # a crash ends with 1, as a broken claim does

import pkgutil
import re

import pytest
import typer
from typer.testing import CliRunner

from redkey import cli
from redkey.cli import build

COMMANDS = typer.main.get_command(build()).commands


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_a_flag_shows_no_value(name):
    shown = CliRunner().invoke(build(), [*name.split(), "--help"])
    assert shown.exit_code == 0
    assert not re.search(r"<bool>|BOOLEAN|\[\[", shown.output)


def test_the_help_leads_with_check_and_report_and_lists_every_command():
    listed = re.findall(r"^\W ([a-z]+)  ", CliRunner().invoke(build(), "--help").output, re.M)
    modules = [each.name for each in pkgutil.iter_modules(cli.__path__) if each.name[0] != "_"]
    assert (listed[:2], sorted(listed)) == (["check", "report"], modules)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_explained(name):
    assert all(param.help for param in COMMANDS[name].params if param.opts[0].startswith("-"))

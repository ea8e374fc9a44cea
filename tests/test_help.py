import re

import pytest
import typer
from typer.testing import CliRunner

from redkey.cli import build

COMMANDS = typer.main.get_command(build()).commands


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_a_flag_shows_no_value(name):
    shown = CliRunner().invoke(build(), [*name.split(), "--help"])
    assert shown.exit_code == 0
    assert not re.search(r"<bool>|BOOLEAN|\[\[", shown.output)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_explained(name):
    assert all(param.help for param in COMMANDS[name].params if param.opts[0].startswith("-"))

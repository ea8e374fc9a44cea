"""Running the command as a user would: in a folder of their own."""

import subprocess
import sys
import textwrap

import pytest

# A causal model in three lines, for tests that are about everything else.
TOY = """
import numpy as np
import redkey

TABLE = np.random.default_rng(0).normal(size=(20, 8))

def toy(ids):
    weights = 1 + np.arange(ids.shape[1])[:, None]
    return np.tanh((TABLE[ids] * weights).cumsum(axis=1) / weights**2)

def decoder(forward, **keywords):
    return redkey.Decoder(forward, **{"vocab_size": 20, "max_length": 12} | keywords)

good = decoder(toy, name="good")
leaky = decoder(lambda ids: toy(ids) + toy(ids)[:, -1:], name="leaky")
"""


@pytest.fixture
def project(tmp_path):
    """Writes model.py, with the toy model and then the given code."""

    def write(code="", name="model.py"):
        (tmp_path / name).write_text(TOY + textwrap.dedent(code))
        return tmp_path

    return write


@pytest.fixture
def toy_code():
    namespace = {}
    exec(TOY, namespace)
    return namespace


@pytest.fixture
def shell(tmp_path):
    """Runs `python -m MODULE ARGUMENTS` in the test's folder."""

    def run(module, *arguments):
        command = [sys.executable, "-m", module, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)

    return run

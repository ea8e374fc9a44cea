"""What a port gets and may return if it runs an engine: a tokenizer, and a file's subject."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import redkey
from redkey_properties.ports.causes import attention
from redkey_properties.ports.checkpoints.reference import ReferenceSuite
from redkey_properties.reference.rounding import EMULATIONS
from redkey_properties.selftest.catalogue.ports import planted
from redkey_spec.configs.presets import FAMILIES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "told", "declared", "verdict"),
    [
        ([], "tf32", None, "pass"),
        ([], None, None, "fail"),
        ([], "tf32", "float32", "fail"),
        ([attention.scale_factor(2)], "tf32", None, "fail"),
    ],
)
def test_a_subject_that_load_returns_tells_its_precision(faults, told, declared, verdict):
    rounding = planted("gpt2", *faults, ops=EMULATIONS["tf32"]())

    def load(folder):
        return replace(rounding.load(folder), precision=told)

    port = redkey.Port(load, family="gpt2", precision=declared)
    (result,) = redkey.check(port, claims="numerics.values", profile="quick").results
    assert result.verdict == verdict


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tokenizer_has_a_word_for_each_id_and_a_first_and_a_last(family, tmp_path):
    checkpoint = ReferenceSuite(family, seed=0).ordinary()
    checkpoint.write(tmp_path)
    words = json.loads(Path(tmp_path, "tokenizer.json").read_text())["model"]["vocab"]
    roles = json.loads(Path(tmp_path, "tokenizer_config.json").read_text())
    assert sorted(words.values()) == list(range(checkpoint.outline.vocab_size))
    # CTranslate2 gives no outputs for a source of these alone. GPT-1 has no special id.
    drawn = {token for ids in checkpoint.inputs(()).values() for token in ids[:, 1:].flat}
    assert family == "gpt1" or not drawn & {words[roles["bos_token"]], words[roles["eos_token"]]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "verdict"), [([], "pass"), ([attention.scale_factor(1.3)], "fail")]
)
def test_int8_in_blocks_passes_and_hides_no_gross_fault(faults, verdict):
    port = planted("llama", *faults, ops=EMULATIONS["int8-blocks"](), precision="int8-blocks")
    (result,) = redkey.check(port, claims="numerics.values", profile="quick").results
    assert result.verdict == verdict


def test_a_large_feature_coarsens_only_its_own_block():
    x = np.random.default_rng(0).normal(size=(4, 64))
    x[:, 0] = 1000

    def error(precision):
        return abs(EMULATIONS[precision]().linear("", x, np.eye(64), None) - x)[:, 32:].max()

    assert error("int8-blocks") < 0.02 < 1 < error("int8-rows")

"""llama.cpp, CTranslate2 and Optimum give the findings of docs/engines.md, and no other alarm."""

import os
import platform
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import redkey

pytestmark = pytest.mark.engine

EXAMPLES = Path(__file__).parents[1] / "examples/engines"

# For each port: the one claim that fails, and what it must say, a phrase for each fault.
WINDOW, LLAMA3 = "sliding window is ignored", "llama3 is ignored"
LENGTH, EPSILON = "original length to be 8,192", "`layer_norm_epsilon`"
ROTATION = ["`rope_theta`", "linear is ignored", LLAMA3, "yarn is ignored"]
GEMMA2 = ["`query_pre_attn_scalar`", "`tie_word_embeddings`", "`layer_types`"]
PORTS = {
    "llama_cpp": {
        **dict.fromkeys(["bert", "roberta", "gpt2"]),
        "t5": ("values", ["output rescale is missing"]),
        "flan_t5": ("options", ["`relative_attention_max_distance`"]),
        "llama": ("options", [LENGTH]),
        **dict.fromkeys(["mistral", "mixtral"], ("options", [WINDOW, LENGTH])),
        **dict.fromkeys(["qwen2", "qwen3"], ("options", [WINDOW, LLAMA3])),
        "gemma2": ("options", [*GEMMA2, *ROTATION]),
    },
    "ctranslate2": {
        **dict.fromkeys(["bert", "roberta", "bart", "llama"]),
        "mistral": ("options", ["a window of 7 tokens", "raised ValueError"]),
        **dict.fromkeys(["gpt2", "t5", "flan_t5"], ("options", [EPSILON])),
        **dict.fromkeys(["qwen2", "qwen3"], ("options", [WINDOW])),
        "gemma2": ("options", ["`attention_bias`", *ROTATION]),
    },
    "optimum": {
        **dict.fromkeys(["bert", "roberta", "gpt2", "bart"]),
        # It loads through transformers 4, which misreads these keys as 5 writes them.
        **dict.fromkeys(["t5", "flan_t5"], ("options", ["`tie_word_embeddings` = true"])),
        **dict.fromkeys(
            ["llama", "mistral", "qwen2", "qwen3"],
            ("options", ["`rope_theta` absent", "`rope_scaling` absent"]),
        ),
        "gemma2": ("values", ["cap on attention scores is ignored"]),
    },
}


@pytest.fixture
def example(monkeypatch):
    """Imports a module of examples/engines."""
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(EXAMPLES)
    return import_module


def broken(report):
    return {result.claim: result for result in report.results if result.verdict.broken}


@pytest.mark.parametrize(("engine", "family"), [(e, family) for e in PORTS for family in PORTS[e]])
def test_an_engine_as_a_port(example, engine, family):
    report = redkey.check(getattr(example(f"{engine}_ports"), family))
    if PORTS[engine][family] is None:
        assert report.ok, str(report)
        assert {r.claim: r.verdict for r in report.results}["numerics.values"] == "pass"
        return
    claim, phrases = PORTS[engine][family]
    assert list(broken(report)) == [f"numerics.{claim}"], str(report)
    message = broken(report)[f"numerics.{claim}"].message
    assert [phrase for phrase in phrases if phrase not in message] == [], message
    assert "unexplained" not in message
    assert message.count("(see `") <= len(phrases), message


@pytest.mark.parametrize("engine", PORTS)
def test_each_finding_shows_without_redkey(example, engine):
    findings = example("findings")
    run = getattr(findings, engine)
    for families, about, moved, usual in findings.FINDINGS[run]:
        for family in families.split():
            control, found = (findings.gap(run, family, options) for options in (usual, moved))
            assert control < 1e-3, (family, about)
            assert found > 5e-3, (family, about)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="It is a fault of x86 processors.")
def test_int8_overflows_in_ctranslate2_without_vnni():
    def gap(mkl):
        settings = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "CT2_USE_MKL": mkl}
        command = [sys.executable, EXAMPLES / "findings.py", "int8"]
        return float(subprocess.check_output(command, env=settings).split()[-1])

    assert gap(mkl="0") > 4 * gap(mkl="1")


@pytest.fixture
def convert(example, tmp_path):
    """Writes a checkpoint and converts it. Gives the two as targets."""
    save, converters = example("checkpoints").save, example("converters")

    def converted(family, form, **options):
        save(tmp_path, family, width=256 if "_K" in form else 64, **options)
        if form.islower():
            path = converters.to_ctranslate2(tmp_path, form)
        elif form.startswith("Q"):
            path = converters.quantise(converters.to_gguf(tmp_path), form)
        else:
            path = converters.to_gguf(tmp_path, form)
        return str(path), f"hf:{tmp_path}"

    return converted


@pytest.mark.parametrize(
    ("family", "form", "options"),
    [
        *(("llama", form, {}) for form in ("MOSTLY_F16", "Q8_0", "Q4_K_M", "int8")),
        ("qwen3", "MOSTLY_BF16", {}),
        ("mixtral", "Q4_0", {}),
        ("gpt2", "Q4_0", {}),
        *(("gemma2", form, {"sliding_window": 7}) for form in ("Q8_0", "float32")),
        *(("bert", form, {}) for form in ("Q8_0", "int8")),
        *(("t5", form, {"tie_word_embeddings": False}) for form in ("Q8_0", "int8")),
    ],
)
def test_a_sound_conversion_passes_every_claim(convert, family, form, options):
    target, original = convert(family, form, **options)
    # A token out of place would hide in these, so only an accepted loss gives a verdict.
    is_coarse = "Q4" in form or (family, form) == ("t5", "int8")
    subject = redkey.from_ctranslate2 if form.islower() else redkey.from_gguf
    report = redkey.check(subject(target, max_kl=0.3) if is_coarse else target, against=original)
    assert report.ok, str(report)
    assert {r.claim: r.verdict for r in report.results}["numerics.original"] == "pass"


QWEN_WINDOW = {"sliding_window": 7, "use_sliding_window": True, "max_window_layers": 0}


@pytest.mark.parametrize(
    ("family", "form", "options", "named"),
    [
        ("mistral", "ALL_F32", {"sliding_window": 7}, "sliding_window"),
        ("mistral", "Q4_0", {"sliding_window": 7}, "sliding_window"),
        ("gemma2", "Q8_0", {"query_pre_attn_scalar": 160}, "1/sqrt(head width)"),
        ("t5", "MOSTLY_F16", {}, "8 times the original's"),
        ("qwen3", "int8", QWEN_WINDOW, "sliding_window"),
    ],
)
def test_a_faulty_conversion_fails_against_its_checkpoint(convert, family, form, options, named):
    target, original = convert(family, form, **options)
    (result,) = redkey.check(target, against=original, claims="numerics").results
    assert result.verdict == "fail"
    assert named in " ".join(result.notes)

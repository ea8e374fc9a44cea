"""A bare attention function: what a failure says, and the libraries' own kernels."""

import sys
from pathlib import Path

import numpy as np
import pytest

import redkey
from redkey_properties.selftest.catalogue import specimens
from redkey_properties.selftest.catalogue.attention.kernel import Kernel, changed

PROGRAM = Path(__file__).with_name("reference_program.py")
SPECIMENS = {specimen.name.removeprefix("attention_"): specimen for specimen in specimens()}


def results(subject, **options):
    return {each.claim: each for each in redkey.check(subject, **options).results}


def verdicts(subject, **options):
    found = results(subject, **options).items()
    return {claim.partition(".")[2]: each.verdict for claim, each in found}


def failure(name):
    specimen = SPECIMENS[name]
    return results(specimen.build(), claims=specimen.breaks, profile="quick")[specimen.breaks]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause", "value"),
    [
        ("aligned_to_the_start", "other_alignment", "start"),
        ("diagonal_one_ahead", "diagonal_ahead", ""),
        ("drops_a_ragged_tile", "tile_dropped", "64"),
        ("drops_a_ragged_tile_in_bfloat16", "tile_dropped", "256"),
        ("window_inclusive", "other_window", "129"),
        ("sum_not_rescaled", "stale_sum", "64"),
        ("output_not_rescaled_in_float16", "stale_output", "32"),
        ("nothing_rescaled", "nothing_rescaled", "128"),
        ("reads_its_filling", "filling_read", "16"),
        ("rounds_inside", "rounds_inside", '"float16"'),
        ("scaled_by_all_heads", "scale_of_all_heads", ""),
        ("scale_of_width_64", "fixed_scale", "0.125"),
        ("exp2_in_bfloat16", "base_two", ""),
        ("cap_ignored", "cap_ignored", ""),
        ("key_heads_tiled", "heads_tiled", ""),
        ("keep_replaces_the_causal_mask", "keep_replaces_causal", ""),
        ("hidden_tile_gives_nan", "hidden_tile", ""),
        ("bias_in_base_two", "bias_in_base_two", ""),
        ("with_dropout", "random", ""),
        ("never_subtracts", "no_maximum", ""),
        ("maximum_starts_at_zero", "maximum_from_zero", ""),
    ],
)
def test_the_cause_is_named(name, cause, value):
    found = failure(name)
    assert found.causes == (f"attention.{cause}",)
    assert value in found.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "cause", "value"),
    [
        ({"scale": lambda _, query, given: 1.3 / query.shape[-1] ** 0.5}, "scale_factor", "1.3 "),
        ({"capped": lambda _, x, scale: 20 * np.tanh(x * scale / 20)}, "other_cap", " 20"),
        ({"biased": lambda _, scores, bias: scores + 0.4 * bias}, "bias_factor", "0.4 "),
    ],
)
def test_a_number_is_fitted(step, cause, value):
    found = results(changed(**step)().subject(max_length=70), profile="quick").values()
    [broken] = (each for each in found if each.verdict.broken)
    assert broken.causes == (f"attention.{cause}",)
    assert value in broken.notes[0]


@pytest.mark.parametrize("name", ["epsilon_in_the_sum", "scale_of_the_padded_width"])
def test_an_unknown_cause_gets_no_name(name):
    found = failure(name)
    assert (found.verdict, found.causes) == ("fail", ())


def test_a_failure_has_the_smallest_shape_and_its_grid():
    found = failure("drops_a_ragged_tile_in_bfloat16")
    [grid] = found.evidence
    assert (grid.expected, grid.measured) == (["#" * 24], ["#" * 23 + "."])
    assert grid.name == "queries 0 to 0, keys 233 to 256"


@pytest.mark.parametrize(
    ("causal", "grid"), [(True, ["#...", "##..", "###.", "####"]), (False, ["##"] * 5)]
)
def test_a_pass_shows_the_worked_example(causal, grid):
    report = redkey.check(Kernel(causal).subject(max_length=9), claims="attention.reads")
    assert [item.measured for each in report.results for item in each.evidence] == [grid]
    assert " ".join(grid[-1]) in str(report)


def test_a_refused_shape_points_to_the_declarations():
    def attend(query, key, value):
        assert query.shape == key.shape
        return Kernel().attend(query, key, value)

    found = results(redkey.Attention(attend, causal=True, max_length=9))["attention.output"]
    assert found.verdict == "error"
    assert "equal_lengths" in found.notes[0]
    assert redkey.check(redkey.Attention(attend, causal=True, max_length=9, equal_lengths=True)).ok


def test_a_function_of_tensors_is_told_to_declare_its_arrays():
    subject = redkey.Attention(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, causal=False)
    [note] = results(subject, claims="attention.output")["attention.output"].notes
    assert 'arrays="torch"' in note
    assert "head_widths" not in note


@pytest.mark.parametrize(
    "step",
    [
        {"hidden": lambda _, x, readable: np.where(readable, x, x - 1e4)},
        {"capped": lambda kernel, x, scale: kernel.stored(x).astype(np.float32) * scale},
    ],
    ids=["a mask of -10,000", "a product that overflows"],
)
def test_a_limited_range_shows_in_float16(step):
    subject = changed(**step)(precision="float16").subject(max_length=4, head_widths=[64])
    found = results(subject, claims="attention.extremes", profile="quick")["attention.extremes"]
    assert found.variant == "limited_range"


@pytest.mark.parametrize("mask", [1e5, 1e9, 1e30, np.inf])
def test_scores_are_swept_to_the_limit_of_the_format(mask):
    kernel = changed(hidden=lambda _, x, readable: np.where(readable, x, -mask))
    subject = kernel().subject(max_length=4, head_widths=[64])
    found = results(subject, claims="attention.extremes", profile="quick")["attention.extremes"]
    assert found.verdict == ("pass" if mask == np.inf else "variant")


def test_a_window_that_was_not_reached_does_not_pass():
    subject = Kernel().subject(window=6000, max_length=None, equal_lengths=True, head_widths=[4])
    assert verdicts(subject, claims="attention.window", profile="quick")["window"] == "inconclusive"


@pytest.mark.parametrize(
    ("attend", "claim"),
    [
        (lambda q, k, v: (q, k), "output"),
        (lambda q, k, v: None, "output"),
        (lambda q, k, v: q.astype(int), "output"),
        (lambda q, k, v: q * np.nan, "reads"),
        (lambda q, k, v: q * 0, "reads"),
    ],
)
def test_a_useless_function_fails(attend, claim):
    found = verdicts(redkey.Attention(attend, causal=True, max_length=4), profile="quick")
    assert found[claim] == "fail"


@pytest.mark.parametrize(
    "backward",
    [lambda q, k, v, g: None, lambda q, k, v, g: (q, k), lambda q, k, v, g: (q[0], None, "v")],
)
def test_a_malformed_backward_fails(backward):
    subject = Kernel().subject(max_length=2, head_widths=[4], backward=backward)
    assert verdicts(subject, claims="attention.gradients", profile="quick")["gradients"] == "fail"


@pytest.mark.parametrize(
    "facts",
    [
        {"head_widths": 64},
        {"window": 0},
        {"softcap": -1},
        {"align": "left"},
        {"precision": "int8"},
        {"gradients": True},
        {"causal": "yes"},
    ],
    ids=str,
)
def test_a_wrong_declaration_is_named(facts):
    with pytest.raises(redkey.UsageError, match=next(iter(facts))):
        redkey.Attention(Kernel().attend, **{"causal": True} | facts)


def assert_holds(subject, *claims):
    found = verdicts(subject, profile="quick")
    assert set(found.values()) <= {"pass", "skipped"}
    assert {found[claim] for claim in ("reads", "values", "extremes", *claims)} == {"pass"}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.peer
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_scaled_dot_product_attention(torch, precision):
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def causal(query, key, value, scale=None):
        return sdpa(query, key, value, is_causal=True, scale=scale, enable_gqa=True)

    def masked(query, key, value, keep, bias):
        return sdpa(query, key, value, bias.masked_fill(~keep[:, None, None], -torch.inf))

    facts = {"arrays": "torch", "precision": precision, "gradients": True, "max_length": 300}
    subject = redkey.Attention(causal, causal=True, align="start", grouped=True, **facts)
    assert_holds(subject, "groups", "scale", "gradients")
    assert_holds(redkey.Attention(masked, causal=False, **facts), "padding", "bias", "gradients")


@pytest.mark.peer
def test_a_detached_key_has_the_wrong_gradient(torch):
    def attend(query, key, value):
        return torch.nn.functional.scaled_dot_product_attention(query, key.detach(), value)

    subject = redkey.Attention(attend, causal=False, arrays="torch", gradients=True, max_length=9)
    assert "the gradient of key" in results(subject)["attention.gradients"].message


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention(torch):
    from torch.nn.attention.flex_attention import flex_attention

    def attend(query, key, value):
        def causal(score, row, head, q, k):
            return torch.where(k <= q, 30 * torch.tanh(score / 30), -torch.inf)

        return flex_attention(query, key, value, causal, enable_gqa=True)

    facts = {"causal": True, "align": "start", "softcap": 30.0, "grouped": True, "max_length": 70}
    with torch.compiler.set_stance("force_eager"):
        assert_holds(redkey.Attention(attend, arrays="torch", **facts), "softcap", "groups")


@pytest.mark.peer
def test_dot_product_attention_of_jax():
    jax = pytest.importorskip("jax")

    @jax.jit
    def attend(*given):
        heads_last = (each.swapaxes(1, 2) for each in given)
        return jax.nn.dot_product_attention(*heads_last, is_causal=True).swapaxes(1, 2)

    facts = {"causal": True, "align": "start", "max_length": 4, "head_widths": [8]}
    assert_holds(redkey.Attention(attend, arrays="jax", gradients=True, **facts), "gradients")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention_of_few_shapes", "attention_gradient_without_the_cap"])
def test_the_protocol_changes_no_verdict(name):
    [served] = redkey.from_process([sys.executable, PROGRAM, name])
    local = SPECIMENS[name.removeprefix("attention_")].build()
    assert verdicts(served, profile="quick") == verdicts(local, profile="quick")

"""A bare attention function: what a failure says, and the libraries' own kernels."""

import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import redkey
from redkey_impl.ops import Ops
from redkey_properties.attention.harness.case import AttentionCase, Widths, build_inputs
from redkey_properties.reference.attention import attention_with_sinks
from redkey_properties.selftest.catalogue import specimens
from redkey_properties.selftest.catalogue.attention.kernel import (
    Kernel,
    changed,
    is_unsupported,
    refusing,
)
from redkey_reports.summary import summarise
from redkey_spec.attention_equation import scores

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
        ("sinks_ignored", "sinks_ignored", ""),
        ("sinks_over_the_maximum_in_float16", "sinks_over_maximum", ""),
        ("sinks_in_base_two_in_bfloat16", "sinks_in_base_two", ""),
        ("sinks_of_the_key_heads", "sinks_of_key_heads", ""),
        ("sinks_capped_in_bfloat16", "sinks_capped", ""),
        ("sinks_undeclared", "own_sinks", "`sinks`"),
        ("scaled_by_the_values_in_bfloat16", "scale_of_values", ""),
        ("keys_cut_to_the_values_in_float16", "keys_cut", ""),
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
def test_a_pass_keeps_the_worked_example(causal, grid):
    report = redkey.check(Kernel(causal).subject(max_length=9), claims="attention.reads")
    assert [item.measured for each in report.results for item in each.evidence] == [grid]
    assert " ".join(grid[-1]) in summarise(report, verbose=True)


def test_a_refused_shape_points_to_the_declarations():
    def attend(query, key, value):
        assert query.shape == key.shape
        return Kernel().attend(query, key, value)

    found = results(redkey.Attention(attend, causal=True, max_length=9))["attention.output"]
    assert found.verdict == "error"
    assert "equal_lengths" in found.notes[0]
    assert redkey.check(redkey.Attention(attend, causal=True, max_length=9, equal_lengths=True)).ok


def output_of(subject):
    return results(subject, claims="attention.output", profile="quick")["attention.output"]


def raising(error, where):
    def refuses(query, key, value):
        if where(*query.shape[:3], *key.shape[2:]):
            raise error

    return refusing(Kernel(causal=False).subject(max_length=512), refuses)


@pytest.mark.parametrize(
    ("where", "listed"),
    [
        (lambda b, h, t, s, w: s == 1, "one key."),
        (lambda b, h, t, s, w: w % 8, "widths 4, 7."),
        (lambda b, h, t, s, w: t < 4 or s > 130, "fewer than 4 queries; more than 130 keys."),
        (lambda b, h, t, s, w: t > s or h > 32, "more queries than keys; more than 32 heads."),
    ],
)
def test_refused_shapes_are_listed(where, listed):
    found = output_of(raising(ValueError, where))
    assert (found.verdict, found.coverage.partition(": ")[2]) == ("pass", listed)


@pytest.mark.parametrize(
    ("error", "where"),
    [
        (ValueError, lambda b, h, t, s, w: True),
        (ValueError, lambda b, h, t, s, w: b > 1),
        (ValueError, lambda b, h, t, s, w: h > 1 or s == 1),
        (ValueError, lambda b, h, t, s, w: t > 1),
        (ValueError, lambda b, h, t, s, w: s > 32),
        (ValueError, lambda b, h, t, s, w: s % 16),
        (ValueError, lambda b, h, t, s, w: s == 65),
        (ValueError, lambda b, h, t, s, w: w != 64),
        (IndexError, lambda b, h, t, s, w: s == 1),
        (RuntimeError("an illegal memory access"), lambda b, h, t, s, w: s > 256),
        (ValueError, lambda b, h, t, s, w: s > 256 and np.ones(2) + np.ones(3)),
        (ValueError, lambda b, h, t, s, w: s == 1 and np.stack([])),
    ],
)
def test_a_crash_or_too_many_refusals_are_an_error(error, where):
    assert output_of(raising(error, where)).verdict == "error"


def test_raising_now_and_then_is_no_refusal():
    calls = iter(range(10**6))
    assert output_of(raising(ValueError, lambda *_: next(calls) == 3)).verdict == "error"


def test_raising_on_a_mask_is_no_refusal():
    def attend(query, key, value, keep=None):
        assert keep is None
        assert key.shape[2] > 1
        return Kernel().attend(query, key, value)

    subject = redkey.Attention(attend, causal=True, max_length=4, head_widths=[4])
    found = verdicts(subject, profile="quick")
    assert (found["values"], found["padding"]) == ("pass", "error")


def test_the_last_line_lists_the_refusals_and_a_window_beyond_them_does_not_pass():
    subject = refusing(Kernel(window=300).subject(head_widths=[4, 8]), is_unsupported)
    report = redkey.check(subject, claims=["attention.reads", "attention.window"], profile="quick")
    assert [each.verdict for each in report.results][-2:] == ["pass", "inconclusive"]
    assert "width 4; one key; more than 200 keys" in " ".join(str(report).split())


def test_the_backward_pass_may_refuse_more_and_leave_out_the_sinks():
    subject = attention_with_sinks(Ops(), causal=True, max_length=4, head_widths=[4])

    def backward(query, key, value, gradient, sinks):
        assert key.shape[2] > 1
        return subject.backward(query, key, value, gradient, sinks)[:3]

    found = results(replace(subject, backward=backward), profile="quick")
    assert (found["attention.values"].coverage, found["attention.gradients"].verdict) == (
        "",
        "pass",
    )
    assert all(each in found["attention.gradients"].coverage for each in ("one key", "sinks"))


@pytest.mark.parametrize(("most", "verdict"), [(20_000, "pass"), (100, "inconclusive")])
def test_running_out_of_memory_is_no_fault(most, verdict):
    found = output_of(raising(MemoryError, lambda b, h, t, s, w: b * h * t * s > most))
    assert found.verdict == verdict
    assert "memory" in (found.coverage + found.message).lower()


def test_other_values_or_a_sink_point_to_their_declarations():
    narrow = refusing(Kernel().subject(max_length=4), lambda q, k, v: v.shape[3] != 2)
    assert "value_widths" in output_of(narrow).notes[0]
    assert output_of(replace(narrow, value_widths=[2])).verdict == "pass"

    def unscaled(query, key, value):
        return Kernel().attend_with_sinks(query, key, value, scale=1, sinks=np.ones(query.shape[1]))

    subject = redkey.Attention(unscaled, causal=True, max_length=4, head_widths=[4])
    assert "`sinks`" in results(subject, profile="quick")["attention.normalised"].notes[0]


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


@pytest.mark.parametrize("size", [16, 128, 1000])
@pytest.mark.parametrize("kind", ["above", "below"])
def test_extreme_scores_tie_or_lie_too_far_apart_for_rounding_to_matter(kind, size):
    subject = Kernel(precision="bfloat16").subject()
    inputs = build_inputs(subject, AttentionCase(1, 40, Widths(48, 48), scores=kind, size=size), 0)
    lower, higher = np.unique(scores(subject, inputs))
    assert higher - lower > 7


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
        {"value_widths": []},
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
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_sinks_get_their_gradient_from_torch(torch, precision):
    def attend(query, key, value, sinks):
        scores = query @ key.mT / query.shape[-1] ** 0.5
        column = sinks[:, None, None].expand(*scores.shape[:3], 1)
        return torch.cat([scores, column], -1).softmax(-1)[..., :-1] @ value

    facts = {"arrays": "torch", "precision": precision, "gradients": True, "max_length": 70}
    subject = redkey.Attention(attend, causal=False, head_widths=[24], value_widths=[16], **facts)
    assert_holds(subject, "sinks", "gradients")
    detached = replace(subject, attend=lambda q, k, v, sinks: attend(q, k, v, sinks.detach()))
    assert "of the sinks" in results(detached, profile="quick")["attention.gradients"].message


@pytest.mark.peer
def test_a_native_refusal_is_listed_and_a_native_crash_is_not(torch):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def attend(query, key, value):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION), warnings.catch_warnings(action="ignore"):
            return torch.nn.functional.scaled_dot_product_attention(query, key, value)

    widths = {"head_widths": [8, 16], "value_widths": [16]}
    subject = redkey.Attention(attend, causal=False, arrays="torch", max_length=512, **widths)
    assert output_of(subject).coverage.endswith("width 8/16.")
    cut = replace(subject, attend=lambda q, k, v: q @ k.mT @ v[:, :, :256])
    assert output_of(cut).verdict == "error"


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

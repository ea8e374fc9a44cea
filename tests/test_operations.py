"""Any array function against a plain one: what a failure says, and the libraries' own kernels."""

from dataclasses import replace

import numpy as np
import pytest

import redkey
from redkey import ops
from redkey_properties.selftest.catalogue import specimens

SPECIMENS = {specimen.name: specimen for specimen in specimens()}
ROWS = {"x": "rows width"}
NORM = ROWS | {"gain": "width"}
LOSS = {"logits": "rows vocab", "labels": "rows < vocab"}


def results(subject, **options):
    found = redkey.check(subject, **{"profile": "quick"} | options).results
    return {each.claim.partition(".")[2]: each for each in found}


def values(function, plain, shapes=ROWS, **facts):
    subject = redkey.Operation(function, against=plain, shapes=shapes, **facts)
    return results(subject, claims="operation.values")["values"]


def assert_ok(function, plain, shapes, **facts):
    report = redkey.check(redkey.Operation(function, against=plain, shapes=shapes, **facts))
    assert report.ok, report
    return {each.claim.partition(".")[2]: each.verdict for each in report.results}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("norm_that_loses_its_tail", "tail", "block of 32"),
        (
            "norm_backward_of_whole_groups_of_rows",
            "tail",
            "along rows, the tail past the last whole block of 16",
        ),
        ("gate_of_one_block", "one_block", "block of 1024"),
        ("norm_over_its_padded_width", "filled_to_power", "along width"),
        ("loss_summed_over_rows", "sum_for_mean", "rows times"),
        ("norm_without_a_gradient_for_its_gain", "no_gradient", "missing"),
        ("norm_with_a_doubled_gradient", "factor", "2 times"),
        ("norm_with_the_first_rows_upstream", "upstream_first", "first row"),
        ("loss_that_ignores_its_upstream", "upstream_ignored", "ignored"),
        ("norm_that_ignores_strides", "strides", "strides"),
        ("loss_that_counts_ignored_labels", "ignored_counted", "counted"),
        ("norm_backward_without_its_second_term", "", ""),
        ("norm_with_the_first_rows_scale", "", ""),
    ],
)
def test_a_cause_is_named_only_if_it_fits(name, cause, words):
    specimen = SPECIMENS[name]
    [failure] = results(specimen.build(), claims=specimen.breaks).values()
    assert failure.verdict == "fail"
    assert list(failure.causes) == [f"operation.{cause}"] * bool(cause)
    assert words in " ".join(failure.notes)


def test_a_failure_has_the_smallest_shape():
    found = values(lambda x: x + (len(x) > 6 and x.shape[1] > 20), lambda x: x)
    assert "x[7, 21]" in found.message


@pytest.mark.slow
def test_rare_wrong_values_are_not_taken_for_a_lost_block():
    subject = redkey.Operation(lambda x: x * (abs(x) > 1e-4), against=lambda x: x, shapes=ROWS)
    [found] = results(subject, claims="operation.values", profile="default").values()
    assert (found.verdict, found.causes) == ("fail", ())


@pytest.mark.slow
def test_a_crash_on_strides_says_so():
    found = results(refusing(lambda x: not x.flags.c_contiguous, IndexError))["strides"]
    assert found.verdict == "error"
    assert "x sliced" in found.notes[0]


def test_a_factor_of_three_is_not_taken_for_the_usual_three_rows():
    assert values(lambda x: 3 * x, lambda x: x).causes == ("operation.factor",)


def test_a_factor_within_the_noise_is_no_cause():
    found = values(lambda x: x * (1.004 + 0.004 * (x > 4)), lambda x: x, precision="float16")
    assert (found.verdict, found.causes) == ("fail", ())


@pytest.mark.parametrize(
    ("plain", "verdict", "words"),
    [
        (lambda x: x * np.nan, "inconclusive", "not finite"),
        (lambda x: x.dim(), "error", "against(x[3, 64]) raised AttributeError"),
        (lambda x: None, "error", "must return arrays"),
        (lambda x: x * np.random.rand(*x.shape), "error", "two calls"),
        (lambda x: np.sin(1e7 * x.astype(float)), "inconclusive", "could hide any fault"),
        (None, "skipped", "against="),
    ],
)
def test_nothing_passes_without_a_plain_answer(plain, verdict, words):
    subject = redkey.Operation(np.zeros_like, against=plain, shapes=ROWS, sizes={"width": [64]})
    both = results(subject, claims=["operation.output", "operation.values"]).values()
    found = next(each for each in both if each.verdict != "pass")
    assert (found.verdict, words in found.message) == (verdict, True), found.message


def refusing(refuses, error=ValueError):
    def function(x):
        if refuses(x):
            raise error("No.")
        return x + 1

    return redkey.Operation(function, against=lambda x: x + 1, shapes=ROWS)


@pytest.mark.parametrize(
    ("subject", "claim", "verdict"),
    [
        (refusing(lambda x: x.shape[1] > 1024), "values", "pass"),
        (refusing(lambda x: x.shape != (3, 64)), "values", "inconclusive"),
        (refusing(lambda x: x.shape[1] > 1024, IndexError), "output", "error"),
        (refusing(lambda x: abs(x).max() > 100), "extremes", "error"),
        (refusing(lambda x: not x.flags.c_contiguous), "strides", "variant"),
    ],
)
def test_only_shapes_and_strides_may_be_refused(subject, claim, verdict):
    found = results(subject, claims=f"operation.{claim}")[claim]
    assert found.verdict == verdict
    assert ("refused" in found.coverage) == (verdict != "error")


def test_a_label_that_counts_from_the_end_is_not_an_ignored_one():
    def picked(logits, labels):
        return logits[np.arange(len(labels)), labels]

    subject = redkey.Operation(picked, against=picked, shapes=LOSS, sizes={"vocab": [128]})
    assert results(subject, claims="operation.ignored")["ignored"].verdict == "skipped"


def test_axes_may_be_multiples_numbers_or_none():
    seen = set()

    def function(x, cos, one, number):
        seen.add((x.shape[1] / cos.shape[0], one.shape[1], number.shape))
        return ops.rotate(x, cos, cos) * one * number

    shapes = {"x": "rows 2*half", "cos": "half", "one": "rows 1", "number": ""}
    assert values(function, function, shapes).verdict == "pass"
    assert seen == {(2, 1, ())}


def test_the_plain_function_may_be_another_operation():
    plain = redkey.Operation(ops.silu, shapes=ROWS, sizes={"width": [8]})
    assert results(replace(plain, function=ops.gelu, against=plain))["values"].verdict == "fail"
    assert results(replace(plain, against=plain))["values"].verdict == "pass"


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ({"shapes": ["rows"]}, "must name each argument's axes"),
        ({"shapes": {"x": "rows, width"}}, r"shapes\['x'\] can't be"),
        ({"shapes": {"x": "rows < "}}, r"shapes\['x'\] can't be"),
        ({"shapes": {"x": "rows < n"}}, "no argument of floats"),
        ({"shapes": NORM}, "takes too few arguments"),
        ({"against": "hf:gpt2"}, "against must be a function"),
        ({"sizes": {"widht": [4]}}, "Did you mean width"),
        ({"sizes": {"width": 4}}, "must list"),
        ({"gradients": ["y"]}, "no argument of floats"),
        ({"gradients": "x"}, "a list of arguments"),
        ({"in_place": "yes"}, "True or False"),
        ({"precision": "int8"}, "precision can't be"),
    ],
)
def test_a_wrong_declaration_is_named(facts, words):
    with pytest.raises(redkey.UsageError, match=words):
        redkey.Operation(lambda x: x, **{"against": lambda x: x, "shapes": ROWS} | facts)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.peer
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_the_norms_and_the_loss_of_torch(torch, precision):
    F, facts = torch.nn.functional, {"arrays": "torch", "precision": precision, "gradients": True}
    assert_ok(lambda x, g: F.rms_norm(x, g.shape, g, 1e-6), ops.rms_norm, NORM, **facts)
    with_bias = NORM | {"bias": "width"}
    assert_ok(lambda x, g, b: F.layer_norm(x, g.shape, g, b), ops.layer_norm, with_bias, **facts)
    assert set(assert_ok(F.cross_entropy, ops.cross_entropy, LOSS, **facts).values()) == {"pass"}


@pytest.mark.peer
def test_log_probabilities_may_be_stored_in_half_precision(torch):
    def divergence(x, y):
        logs = x.log_softmax(-1), y.log_softmax(-1)
        return torch.nn.functional.kl_div(*logs, log_target=True, reduction="batchmean")

    def plain(x, y):
        return (y.softmax(-1) * (y.log_softmax(-1) - x.log_softmax(-1))).sum(-1).mean()

    facts = {"arrays": "torch", "precision": "float16", "gradients": True}
    sizes = {"width": [4096, 65536], "rows": [1, 3]}
    assert_ok(divergence, plain, ROWS | {"y": "rows width"}, sizes=sizes, **facts)


@pytest.mark.peer
@pytest.mark.parametrize("name", ["gelu", "relu", "silu", "softmax", "log_softmax"])
def test_the_plain_functions_are_those_of_torch(torch, name):
    x, keywords = torch.linspace(-9, 9, 24).reshape(3, 8), {"dim": -1} if "max" in name else {}
    due = getattr(torch.nn.functional, name)(x, **keywords).numpy()
    for given in x, x.numpy():
        np.testing.assert_allclose(np.asarray(getattr(ops, name)(given)), due, atol=1e-5)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("slope", "claim"),
    [
        (lambda x, s, g: g * s * (1 + x * (1 - s)), ""),
        (lambda x, s, g: g * s, "gradients"),
        (lambda x, s, g: g.mul_(s * (1 + x * (1 - s))), "untouched"),
    ],
)
def test_a_backward_pass_of_ones_own_in_bfloat16(torch, slope, claim):
    class Silu(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return torch.nn.functional.silu(x)

        @staticmethod
        def backward(context, gradient):
            x = context.saved_tensors[0].float()
            return slope(x, x.sigmoid(), gradient.contiguous())

    facts = {"arrays": "torch", "precision": "bfloat16", "gradients": True}
    subject = redkey.Operation(Silu.apply, against=torch.nn.functional.silu, shapes=ROWS, **facts)
    broken = [name for name, each in results(subject).items() if each.verdict.broken]
    assert broken == [claim] * bool(claim)


@pytest.mark.peer
def test_a_backward_pass_may_not_read_what_a_later_call_saved(torch):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            Square.saved = x.detach()
            return x * x

        @staticmethod
        def backward(context, gradient):
            return 2 * Square.saved * gradient

    facts = {"shapes": ROWS, "arrays": "torch", "gradients": True}
    subject = redkey.Operation(Square.apply, against=torch.square, **facts)
    found = results(subject, claims="operation.repeatable")["repeatable"]
    assert (found.verdict, "after a later forward call" in found.message) == ("fail", True)


@pytest.mark.peer
def test_gradients_that_are_all_missing_do_not_pass(torch):
    facts = {"shapes": ROWS, "arrays": "torch", "gradients": True}
    subject = redkey.Operation(torch.detach, against=torch.detach, **facts)
    assert results(subject, claims="operation.gradients")["gradients"].verdict == "inconclusive"


@pytest.mark.peer
def test_a_function_in_place_has_gradients_if_it_says_so(torch):
    subject = redkey.Operation(torch.relu_, against=ops.relu, shapes=ROWS, arrays="torch")
    assert results(subject)["untouched"].verdict == "fail"
    assert redkey.check(replace(subject, in_place=True, gradients=True), profile="quick").ok


@pytest.mark.peer
def test_functions_of_jax():
    jax = pytest.importorskip("jax")
    facts = {"arrays": "jax", "gradients": True, "sizes": {"width": [24], "rows": [3]}}
    assert_ok(jax.nn.softmax, ops.softmax, ROWS, precision="bfloat16", **facts)

    def leaky(x):
        return x * jax.lax.stop_gradient(jax.nn.sigmoid(x))

    found = results(redkey.Operation(leaky, against=jax.nn.silu, shapes=ROWS, **facts))
    assert (found["values"].verdict, found["gradients"].verdict) == ("pass", "fail")

"""What an own claim is given, and how its ending is judged."""

import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import hypothesis
import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import redkey
from redkey import strategies
from redkey.own.claims import collected
from redkey_impl.models import tiny_model
from redkey_properties import frameworks
from redkey_properties.reference.models import as_subject
from redkey_reports import stored
from redkey_spec.errors import Caution


@pytest.fixture(autouse=True)
def _no_claim_outlives_its_test():
    with collected():
        yield


@pytest.fixture
def good(toy_code):
    return toy_code["good"]


def define(rule=lambda subject: subject.name and None, id="course.mine", **keywords):
    return redkey.claim(id, "It is so.", **{"applies_to": redkey.Decoder} | keywords)(rule)


def judge(rule, subject, **options):
    with collected():
        define(rule, applies_to=type(subject))
        options = {"claims": "course", "profile": "quick"} | options
        return redkey.check(subject, **options).results[-1]


def for_all(strategy, body):
    return lambda subject: given(strategy(subject))(lambda drawn: body(subject, drawn))()


def check_that(holds):
    assert holds


def test_a_failure_shows_the_smallest_example_and_none_of_our_frames(good):
    def bounded(subject):
        @given(strategies.ids(subject))
        def holds(ids):
            assert subject.forward(ids).shape[1] < 3, "too long"

        holds()

    result = judge(bounded, good)
    assert (result.verdict, result.statement) == ("fail", "It is so.")
    assert result.message.startswith("too long")
    smallest, stack = (item.text for item in result.evidence)
    assert "ids=array([[0, 0, 0]])" in smallest
    assert [line.split()[-1] for line in stack.splitlines() if "File" in line] == [
        "bounded",
        "holds",
    ]


def never_called(subject):
    @given(strategies.ids(subject))
    def holds(ids):
        raise AssertionError


def nothing_raised(subject):
    with pytest.raises(IndexError):
        subject.forward([[1]])


def subject_raised(subject):
    with pytest.raises(IndexError):
        subject.forward([[99]])


def two_bugs(subject):
    @settings(report_multiple_bugs=True)
    @given(st.integers(0, 3))
    def holds(number):
        assert 1 / number < 1

    holds()


def flaky(subject):
    calls = iter([False])
    given(st.integers())(lambda _: check_that(next(calls, True)))()


def fails_and_then_skips(subject):
    endings = iter([pytest.fail])
    given(st.integers())(lambda _: next(endings, pytest.skip)("the reason"))()


def named_but_not_called(subject):
    first, second = (given(st.none())(body) for body in (lambda _: None, check_that))
    first()
    second  # noqa: B018


def lambda_called(subject):
    holds = given(strategies.ids(subject))(lambda ids: check_that(subject.forward(ids).size))
    holds()


ENDINGS = {
    "pass": [
        lambda s: s.forward([[1, 2]]).max() < 50,
        lambda s: [s.forward([[1]]) < 50, True],
        lambda s: check_that(s.vocab_size == 20),
        for_all(strategies.ids, lambda s, ids: None),
        subject_raised,
        lambda_called,
    ],
    "fail": [
        lambda s: np.testing.assert_allclose(s.forward([[1]]), 0),
        lambda s: pytest.fail("by hand"),
        *(nothing_raised, two_bugs, flaky, fails_and_then_skips),
    ],
    "error": [
        lambda s: s.forward([[1]]),
        lambda s: s.forward([[1]])[:0] < 50,
        lambda s: s.forward([[1]]) > 50,
        *(lambda s, value=value: value for value in (1, "no", {"a": False}, False, (False, "no"))),
        lambda s: (check_that(False) for _ in "x"),
        lambda s: given(st.none())(lambda _: None),
        *(never_called, named_but_not_called),
        for_all(strategies.ids, lambda s, ids: False),
        for_all(lambda s: st.booleans(), lambda s, _: assume(False)),
        lambda s: s.forward([[99]]),
        lambda s: s.forward([[1]], kep=True),
        lambda s: 1 / 0,
        lambda s: sys.exit(0),
        lambda s: pytest.xfail("later"),
    ],
    "skipped": [
        lambda s: pytest.skip("Add a cache."),
        lambda s: s.forward([[1, 2]], keep=[[True, False]]),
    ],
}


@pytest.mark.filterwarnings("error::redkey_spec.errors.Caution")
@pytest.mark.parametrize(
    ("verdict", "rule"), [(verdict, rule) for verdict in ENDINGS for rule in ENDINGS[verdict]]
)
def test_how_it_ends_decides_the_verdict(good, rule, verdict):
    result = judge(rule, good)
    assert result.verdict == verdict
    assert "redkey_properties" not in str(result.evidence)  # as in a crash of our own
    assert bool(result.notes) == (rule is flaky)


@pytest.mark.parametrize("end", [pytest.fail, pytest.skip])
def test_the_user_s_words_are_kept_as_they_are(good, end):
    assert judge(lambda subject: end("x is {large}"), good).message == "x is {large}"


@pytest.mark.parametrize("ending", [lambda: check_that(False), pytest.skip])
def test_whatever_the_subject_raises_is_an_error(toy_code, ending):
    rule = for_all(strategies.ids, lambda subject, ids: subject.forward(ids))
    assert judge(rule, toy_code["decoder"](lambda ids: ending())).verdict == "error"


@pytest.mark.parametrize("rule", [lambda subject: None, lambda subject: subject.step])
def test_a_pass_that_never_used_the_subject_is_warned_of(good, rule):
    with pytest.warns(Caution, match="course.mine"):
        assert judge(rule, good).verdict == "pass"


def test_a_claim_without_its_at_sign_is_warned_of():
    with pytest.warns(Caution, match="course.lost"):
        redkey.claim("course.lost", "It is so.", applies_to=redkey.Decoder)


def test_no_pass_where_python_drops_assertions(good, monkeypatch):
    monkeypatch.setattr(
        "redkey.own.property.sys", SimpleNamespace(flags=SimpleNamespace(optimize=1))
    )
    assert judge(lambda subject: None, good).verdict == "error"


async def asynchronous(subject): ...


def generator(subject):
    yield


@pytest.mark.parametrize(
    "keywords",
    [
        *({"id": bad} for bad in ("mine", "Course.x", "a.b-c", "a.*", "a.b\n", 3)),
        {"id": "causal.no_future"},
        *({"applies_to": bad} for bad in ("Decoder", (), int, None)),
        {"rests_on": 3},
        {"source": None},
        *({"rule": bad} for bad in (asynchronous, generator, lambda: 0, lambda s, ids: 0, 3)),
    ],
)
def test_a_malformed_claim_is_refused_at_once_by_its_id(keywords):
    with pytest.raises(redkey.UsageError) as refusal:
        define(**keywords)
    assert str(keywords.get("id", "course.mine")).strip() in str(refusal.value)


def test_an_empty_statement_and_a_second_use_of_an_id_are_refused():
    with pytest.raises(redkey.UsageError, match="statement"):
        redkey.claim("course.mine", " ", applies_to=redkey.Decoder)
    define()
    with pytest.raises(redkey.UsageError, match=r"course\.mine"):
        define()


def test_a_notebook_s_cell_may_be_run_again(good):
    cell = (
        "@redkey.claim('a.b', 'So.', applies_to=redkey.Decoder)\ndef {}(s): assert s.name == {!r}"
    )
    namespace = {"redkey": redkey}
    exec(cell.format("rule", "other"), namespace)
    exec(cell.format("rule", "good"), namespace)
    assert redkey.check(good, claims="a.b").ok
    assert namespace["rule"](good) is None
    with pytest.raises(redkey.UsageError, match=r"a\.b"):
        exec(cell.format("another", "good"), namespace)


@pytest.mark.parametrize("kinds", [redkey.Encoder | redkey.Decoder, [redkey.Loss, redkey.Decoder]])
def test_a_claim_may_apply_to_several_kinds(good, kinds):
    define(applies_to=kinds)
    assert redkey.check(good, claims="course.*").ok


def test_a_claim_may_rest_on_ours_and_on_a_later_one(toy_code):
    first = define(id="course.first", rests_on="course.later")
    define(id="course.second", rests_on=[first])
    define(id="course.later", rests_on=["causal.no_future"])
    options = {"claims": "course.second", "profile": "quick"}
    assert redkey.check(toy_code["good"], **options).ok
    results = redkey.check(toy_code["leaky"], **options).results
    assert [result.verdict for result in results] == ["fail", "inconclusive"]


@pytest.mark.parametrize(
    ("below", "words"),
    [("causal.no_futur", r"causal\.no_future"), ("course.other", r"course\.other")],
)
def test_an_unknown_foundation_and_a_cycle_are_refused(good, below, words):
    define(rests_on=below)
    define(id="course.other", rests_on="course.mine")
    with pytest.raises(redkey.UsageError, match=words):
        redkey.check(good)


@pytest.mark.parametrize(
    ("id", "ok"), [("causal.x", True), ("output.x", False), ("a.output", False)]
)
def test_an_id_that_is_about_form_earns_no_ok(good, id, ok):
    define(id=id)
    assert redkey.check(good, claims=id).ok == ok


def test_a_claim_that_meets_no_subject_is_warned_of(good):
    define(applies_to=redkey.Masker)
    with pytest.warns(Caution, match=r"course\.mine.*Masker"):
        redkey.check(good, claims=["course", "output.shape"], profile="quick")


def test_every_report_has_the_claim_as_text_and_needs_no_code(good, toy_code, tmp_path):
    with collected():
        redkey.claim("course.mine", "No <b> here.", applies_to=redkey.Decoder, source="Week <4>")(
            lambda subject: pytest.fail("<script>")
        )
        saved = stored.dumps(redkey.check(good, toy_code["leaky"], claims="course"))
    (tmp_path / "run.json").write_text(saved)
    report = redkey.Report.load(tmp_path / "run.json")
    assert "No <b> here." in str(report)
    report.write(tmp_path / "out")
    for pattern in ("index.html", "results.csv", "junit.xml", "*.md"):
        text = next((tmp_path / "out").glob(pattern)).read_text()
        assert all(words in text for words in ("course.mine", " here.", "Week "))
    assert "No &lt;b&gt; here." in (page := (tmp_path / "out/index.html").read_text())
    assert "No <b>" not in page


def draws(subject, **options):
    seen = []

    def rule(subject, rng):
        seen.append(rng.random())

        @given(st.integers())
        def holds(number):
            seen.append((number, rng.random(), np.random.rand(), random.random()))

        return holds() or bool(subject.name)

    assert judge(rule, subject, **options).verdict == "pass"
    return seen


def test_the_seed_and_the_profile_decide_the_draws(good):
    first = draws(good)
    assert first == draws(good)
    other = draws(good, seed=1)
    assert other[0] != first[0]
    assert [drawn[0] for drawn in other[1:]] != [drawn[0] for drawn in first[1:]]
    assert all(len(set(column)) == 10 for column in zip(*first[1:], strict=True))
    assert len(draws(good, profile="default")) == 1 + 50


def test_the_user_s_profile_has_no_effect_but_settings_and_examples_have(good):
    seen = []
    with hypothesis._settings.local_settings(settings(max_examples=1, deadline=1)):
        outside = given(st.integers())(lambda _: seen.append(settings()))

        def rule(subject):
            outside()
            body = example(7)(lambda _: seen.append(settings()))
            settings(max_examples=3, deadline=1)(given(st.integers())(body))()
            return bool(subject.name)

        assert judge(rule, good).verdict == "pass"
    assert [each.max_examples for each in seen] == [10] * 10 + [3] * 4
    assert {(each.deadline, each.database) for each in seen} == {(None, None)}


@settings(max_examples=2, derandomize=True)
@given(st.integers())
def test_a_check_inside_a_hypothesis_test_draws_the_same_and_leaves_its_settings(number):
    subject = redkey.Decoder(np.sin, vocab_size=9, max_length=4, name="any")
    before = repr(settings())
    with ThreadPoolExecutor() as outside:
        assert outside.submit(draws, subject).result() == draws(subject)
    assert repr(settings()) == before


def test_a_function_with_settings_of_its_own_has_no_deadline_wherever_it_is_defined(good):
    @settings(max_examples=2, deadline=1, derandomize=False)
    @given(st.integers())
    def slow(number):
        time.sleep(0.005)

    assert judge(lambda subject: slow() or bool(subject.name), good).verdict == "pass"


def test_a_random_subject_s_failure_is_shrunk(toy_code):
    subject = toy_code["decoder"](lambda ids: np.full((*ids.shape, 1), np.random.rand()))
    rule = for_all(strategies.ids, lambda s, ids: check_that(s.forward(ids).max() < 0.5))
    result = judge(rule, subject)
    assert (result.verdict, result.notes) == ("fail", ())
    assert re.search(r"array\(\[\[\d+\]\]\)", result.evidence[0].text)  # one token


class Tensor:
    """As much of another framework's tensor as shows whether arrays are converted."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


@pytest.fixture
def tensors(monkeypatch):
    def hand_over(value, arrays, device=None):
        return Tensor(value) if arrays == "jax" and isinstance(value, np.ndarray) else value

    monkeypatch.setattr(frameworks, "hand_over", hand_over)


def test_every_kind_of_subject_takes_and_gives_numpy(tensors):
    def twice(ids, *_):
        return Tensor(2 * ids.array)

    state, ids = np.zeros(1), np.array([[1, 2]])
    keywords = {"vocab_size": 9, "arrays": "jax"}
    model = redkey.Decoder(
        lambda ids, keep=None: SimpleNamespace(logits=twice(keep or ids)),
        step=lambda ids, given: [twice(ids), given],
        generate=lambda ids, count: (2 * ids.array).tolist(),
        loss=twice,
        parameters={"weight": Tensor(2 * ids)},
        max_length=4,
        **keywords,
    )
    masker = redkey.Masker(
        lambda ids: {"input_ids": ids, "labels": twice(ids)}, mask_id=0, **keywords
    )
    uses = {
        model: lambda s: [
            *(s.forward(ids), s.forward(0 * ids, keep=ids), s.generate(ids, count=2)),
            *(s.loss(ids, ids), s.parameters["weight"], s.step(ids, None)[0]),
            2 * ids * (s.step(ids, state)[1] is state),
        ],
        masker: lambda s: [s.mask(ids)[1]],
        redkey.Learner(model, shifts=True, train=twice): lambda s: [
            s.train(ids, ids),
            s.model.forward(ids),
        ],
        redkey.Port(lambda folder: twice, family="gpt2", arrays="jax"): lambda s: [s.load("")(ids)],
        redkey.Port(lambda folder: model, family="gpt2"): lambda s: [s.load("")(ids)],
        redkey.Batches([{"labels": Tensor(2 * ids)}]): lambda s: [b["labels"] for b in s.batches],
    }
    for subject, use in uses.items():
        got = []

        def rule(seen, subject=subject, use=use, got=got):
            assert type(seen) is type(subject)
            got += use(seen)

        assert judge(rule, subject).verdict == "pass"
        assert {(type(array), str(array)) for array in got} == {(np.ndarray, "[[2 4]]")}


@pytest.mark.peer
def test_a_torch_subject_takes_and_gives_numpy():
    torch = pytest.importorskip("torch")
    table = torch.nn.Embedding(9, 4).bfloat16().eval()
    subject = redkey.Decoder(lambda ids: table(ids), vocab_size=9, max_length=4, arrays="torch")
    rule = for_all(strategies.ids, lambda s, ids: check_that(s.forward(ids).dtype == np.float32))
    assert judge(rule, subject).verdict == "pass"


def test_batches_are_never_silently_absent_or_endless():
    class Endless:
        def __iter__(self):
            return iter(lambda: ([[1]], [[1]]), None)

    def rule(subject):
        assert sum(1 for _ in subject.batches) == 1000

    assert judge(rule, redkey.Batches(Endless())).verdict == "pass"
    assert judge(rule, redkey.Batches(iter(Endless()))).verdict == "skipped"
    assert judge(rule, redkey.Batches([])).verdict == "error"


def test_a_claim_about_models_is_tried_on_a_port_s():
    define(lambda subject: check_that(subject.forward([[1, 2]]).shape[:2] == (1, 2)))
    port = redkey.Port(lambda folder: lambda ids: ids[..., None] * 1.0, family="gpt2")
    assert redkey.check(port, claims="course", profile="quick").ok


def test_arguments_that_the_subject_needs_are_filled_in(toy_code):
    seen = []

    def step(ids, state, keep, positions):
        seen.append((keep.astype(int).tolist(), positions.tolist()))
        return ids, object()

    def rule(subject):
        _, state = subject.step([[1, 2, 3]], None, keep=[[False, True, True]])
        subject.step([[4]], state)

    assert judge(rule, replace(toy_code["good"], step=step)).verdict == "pass"
    assert seen == [([[0, 1, 1]], [[0, 0, 1]]), ([[0, 1, 1, 1]], [[2]])]


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5"])
def test_padding_changes_nothing_in_the_reference(family):
    def body(subject, batch):
        inputs, masks = [batch.ids], {"keep": batch.keep}
        alone = [batch.ids[:1, batch.keep[0]]]
        if batch.source is not None:
            inputs, masks = [batch.source, batch.ids], masks | {"source_keep": batch.source_keep}
            alone.insert(0, batch.source[:1, batch.source_keep[0]])
        outputs = subject.forward(*inputs, **masks)[:1, batch.keep[0]]
        np.testing.assert_allclose(outputs, subject.forward(*alone), atol=1e-3)

    rule = for_all(lambda subject: strategies.padded_batches(subject, max_length=8), body)
    assert judge(rule, as_subject(tiny_model(family))).verdict == "pass"


@pytest.mark.peer
@pytest.mark.parametrize("framework", ["torch", "jax.numpy"])
def test_a_returned_condition_is_read_in_any_framework(good, framework):
    asarray = pytest.importorskip(framework).asarray

    def verdict(condition):
        return judge(lambda subject: condition(asarray(subject.forward([[1, 2]]))), good).verdict

    assert verdict(lambda outputs: (outputs < 50).all()) == "pass"
    assert verdict(lambda outputs: (outputs > 50).all()) == "error"
    assert verdict(lambda outputs: outputs > 0) == "error"
    assert verdict(lambda outputs: abs(outputs).max()) == "error"

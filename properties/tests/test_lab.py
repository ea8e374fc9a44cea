"""The lab: its data, its axes, what it learns, and what it refuses to compare."""

import math
from dataclasses import replace

import numpy as np
import pytest

from redkey_properties.lab import grammar
from redkey_properties.lab.baselines import Copy, Entropy, Frequencies
from redkey_properties.lab.experiment import ARCHITECTURES, Experiment, pretraining
from redkey_properties.lab.formats import lay_out, logits
from redkey_properties.lab.objectives import OBJECTIVES, TaskExample
from redkey_properties.lab.running import run
from redkey_properties.lab.scores import Score, rank, score
from redkey_properties.lab.studies import STUDIES
from redkey_properties.lab.tables import tabulate
from redkey_properties.lab.tokenisers import BOS, EOS, TOKENISERS
from redkey_properties.lab.trained import BATCH, fit
from redkey_spec.errors import UsageError

pytestmark = pytest.mark.slow

CAUSAL = pretraining("decoder")
CORRECTING = Experiment("decoder", "correction", "from scratch", "generation", steps=1)
LOSS = Score("loss", (1.0, 2.0, 3.0), "earlier tokens", "words", "10 scored tokens", "first")


def fitted(experiment, foundation=None):
    return fit(experiment, np.random.default_rng(0), foundation)


def test_held_out_records_are_unseen_and_a_small_part_of_the_language():
    training, held_out = grammar.splits()
    assert len({*training, *held_out}) == len(training) + len(held_out)
    assert len(set(grammar.records())) == grammar.count([]) == 110_592


def test_the_entropy_counts_the_ways_to_go_on():
    # A place, an article, another colour, and then any thing, or else just the key.
    assert grammar.count(["ann", "puts", "a", "red", "key"]) == 3 * 4 * 3 * 4
    assert grammar.count(["ann", "puts", "a", "red", "box"]) == 3 * 4 * 3
    assert grammar.count(["an"]) == grammar.count(["ann", "key"]) == 0
    tokens = np.mean([len(record.split()) + 1 for record in grammar.splits().held_out])
    assert score(Entropy(CAUSAL), "loss", "").mean == pytest.approx(math.log(110_592) / tokens)


def test_only_per_byte_is_the_entropy_the_same_under_two_tokenisers():
    words, pieces = (Entropy(pretraining("decoder", name)) for name in TOKENISERS)
    assert score(words, "loss", "").mean > 1.2 * score(pieces, "loss", "").mean
    assert score(words, "loss per byte", "").mean == score(pieces, "loss per byte", "").mean


@pytest.mark.parametrize("tokeniser", TOKENISERS.values())
def test_a_tokeniser_loses_nothing(tokeniser):
    assert tokeniser.words(tokeniser.encode(" ".join(grammar.WORDS))) == list(grammar.WORDS)


def test_copying_keeps_all_content_and_makes_no_edit():
    means = [score(Copy(CORRECTING), m, "").mean for m in ("exact", "edits made", "content kept")]
    assert means == [0, 0, 1]


@pytest.mark.parametrize(
    ("policy", "labels", "first_row"),
    [
        ({}, [-100, -100, 12, EOS], None),
        ({"scored": "all"}, [10, 11, 12, EOS], None),
        ({"visibility": "prefix"}, [-100, -100, 12, EOS], [True, True, True, False]),
    ],
)
def test_a_decoder_denoises_under_the_stated_policy(policy, labels, first_row):
    experiment = replace(CAUSAL, objective="span", **policy)
    batch = lay_out(experiment, [TaskExample(np.array([10, 11]), np.array([12, EOS]))])
    assert batch.ids.tolist() == [[BOS, 10, 11, 12]]
    assert batch.labels.tolist() == [labels]
    assert (batch.visible if first_row is None else batch.visible[0, 0].tolist()) == first_row


@pytest.mark.parametrize(
    "experiment",
    [
        Experiment("encoder-decoder", "continuation", "from scratch", "generation", steps=40),
        Experiment("decoder", "span", "from scratch", "generation", steps=40, visibility="prefix"),
        Experiment("decoder", "span", "from scratch", "generation", steps=40, scored="all"),
    ],
    ids=lambda experiment: experiment.design,
)
def test_an_unusual_pairing_learns_and_reads_no_target(experiment):
    trained = fitted(experiment)
    assert trained.nats() < 0.9 * Frequencies(experiment).nats()
    assert trained.prefix_only_nats() == pytest.approx(trained.nats(), rel=1e-4)


def test_a_two_way_model_goes_below_the_entropy_and_fails_on_a_prefix():
    short = replace(CAUSAL, steps=150)
    causal, two_way = run(short, replace(short, architecture="encoder"), seeds=1)
    entropy, guess = (score(kind(CAUSAL), "loss", "").mean for kind in (Entropy, Frequencies))
    assert entropy < causal["loss"].mean < 1.2 * entropy < guess
    assert causal["prefix-only loss"].mean == pytest.approx(causal["loss"].mean, rel=1e-4)
    assert two_way["loss"].mean < 0.5 * entropy
    assert two_way["prefix-only loss"].mean > 2 * entropy
    with pytest.raises(UsageError, match=r"evidence differs .* the target itself"):
        rank(causal["loss"], two_way["loss"])
    assert rank(two_way["prefix-only loss"], causal["prefix-only loss"])[0].design == short.design


def test_fine_tuning_starts_from_the_pretrained_body_and_counts_its_cost():
    base = fitted(replace(CAUSAL, steps=20))
    tuning = Experiment("decoder", "colour", "fine-tuning", "classifier", steps=1)
    tuned, fresh = fitted(tuning, base), fitted(replace(tuning, stage="from scratch"))

    def distance(trained):
        return abs(trained.model.weights["tokens"] - base.model.weights["tokens"]).max()

    assert distance(tuned) < 0.01 < distance(fresh)
    assert tuned.flops == base.flops + fresh.flops


def test_flops_are_six_for_each_weight_and_token_plus_attention():
    trained = fitted(CORRECTING)
    weights, batch = trained.model.weights, lay_out(CORRECTING, CORRECTING.training)
    length = logits(trained.model, batch.take([0])).shape[1]
    matrices = sum(w.size for name, w in weights.items() if name.endswith(("weight", "tokens")))
    attention = 2 * 2 * length * 32  # two products in each of two layers
    assert trained.flops == 6 * BATCH * length * (matrices + attention)


def test_each_fault_costs_what_its_training_loss_does_not_show():
    designs = {name: replace(e, steps=200) for name, e in STUDIES["faults"].designs.items()}
    outcomes = dict(zip(designs, run(*designs.values(), seeds=1), strict=True))
    sound = outcomes.pop("sound")
    assert sound["well formed"].mean > 0.5
    for faulty in outcomes.values():
        assert faulty.curves[0][-1] < 1.3 * sound.curves[0][-1]
        assert faulty["prefix-only loss"].mean > 1.3 * sound["prefix-only loss"].mean
        assert faulty["well formed"].mean < 0.1


def test_a_seed_repeats_whatever_the_number_of_processes():
    experiment = replace(CORRECTING, objective="continuation", steps=10)
    alone, shared = (run(experiment, seed=3, seeds=2, jobs=jobs)[0] for jobs in (1, 2))
    assert alone == shared
    assert alone.curves[0] != alone.curves[1]
    assert run(experiment, seed=4, seeds=1)[0].curves[0] not in alone.curves


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_has_a_baseline_and_a_cost_in_its_table(name):
    def shortened(experiment):
        after = experiment.foundation and shortened(experiment.foundation)
        return replace(experiment, steps=2, after=after)

    designs = {design: shortened(e) for design, e in STUDIES[name].designs.items()}
    done = {outcome.experiment: outcome for outcome in run(*designs.values(), seeds=1)}
    study = STUDIES[name]._replace(designs=designs)
    tables = tabulate({name: study}, done)
    for metric in study.metrics:
        rows = {row["design"]: row for row in tables["lab"] if row["metric"] == metric}
        assert any(design.startswith("baseline") for design in rows)
        assert all(rows[design]["parameters"] * rows[design]["flops"] > 0 for design in designs)
    assert {point["series"] for point in tables["curves"]} >= set(designs)
    done.popitem()
    assert tabulate({name: study}, done)["lab"] == []


def test_the_interval_is_student_s_and_stays_within_what_the_metric_can_be():
    assert replace(LOSS, values=(4.0, 5.0, 6.0)).interval == pytest.approx((2.516, 7.484), abs=1e-3)
    assert replace(LOSS, metric="exact", values=(0.1, 0.9)).interval == (0, 1)
    assert replace(LOSS, values=(1.0,)).interval is None


def test_the_lowest_loss_and_the_highest_share_come_first():
    lower = replace(LOSS, values=(0.5,), design="second")
    assert rank(LOSS, lower) == [lower, LOSS]
    shares = [replace(item, metric="exact") for item in (lower, LOSS)]
    assert rank(*shares) == shares[::-1]


@pytest.mark.parametrize("term", ["metric", "evidence", "tokeniser", "denominator"])
def test_ranking_declines_and_names_just_what_differs(term):
    with pytest.raises(UsageError, match=f"ranked: the {term} differs [^;]*$"):
        rank(LOSS, replace(LOSS, **{term: "another"}))


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"architecture": "gpt"}, "encoder-decoder"),
        ({"objective": "color"}, "Did you mean colour"),
        ({"stage": "finetuning"}, "Did you mean fine-tuning"),
        ({"interface": "classifier"}, "For next token, interface"),
        ({"objective": "mlm", "interface": "fill-in"}, "For decoder, interface"),
        ({"architecture": "encoder", "visibility": "prefix"}, "generating decoder"),
        ({"visibility": "prefix", "scored": "all"}, "two-way prefix"),
        ({"steps": 0}, "steps must be"),
        ({"after": CAUSAL}, "fine-tuning"),
        ({"stage": "fine-tuning", "after": "mlm"}, "must be an Experiment"),
        ({"stage": "fine-tuning", "after": pretraining("encoder")}, "pretrained model, arch"),
        ({"stage": "fine-tuning", "after": CAUSAL, "tokeniser": "pieces"}, "model, tokeniser"),
    ],
)
def test_an_impossible_experiment_is_refused_with_a_remedy(changes, advice):
    with pytest.raises(UsageError, match=advice):
        replace(CAUSAL, **changes)


@pytest.mark.parametrize("options", [{"seed": -1}, {"seeds": 0}, {"jobs": 0}, {"seeds": 2.5}])
def test_an_impossible_run_is_refused(options):
    with pytest.raises(UsageError, match=f"{next(iter(options))} must be"):
        run(CAUSAL, **options)


@pytest.mark.parametrize("tokeniser", TOKENISERS)
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_pairing_that_can_be_stated_can_be_trained(architecture, objective, tokeniser):
    offered = ARCHITECTURES[architecture].interfaces
    for interface in OBJECTIVES[objective].interfaces:
        axes = architecture, objective, "from scratch", interface
        if interface in offered:
            trained = fitted(Experiment(*axes, steps=1, tokeniser=tokeniser))
            assert 0 < trained.nats() < math.inf
        else:
            with pytest.raises(UsageError, match="interface"):
                Experiment(*axes)

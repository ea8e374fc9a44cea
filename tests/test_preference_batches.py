"""What a run says of preference pairs. The catalogue has their planted faults."""

import json

import numpy as np
import pytest

import redkey
from redkey_properties import frameworks
from redkey_properties.reference import batches as reference
from redkey_properties.reference.batches import REPLY, stacked, with_completion_mask
from redkey_properties.reference.objectives import EOS
from redkey_properties.selftest.catalogue import specimens
from redkey_properties.selftest.catalogue.data.chats import padded
from redkey_spec.errors import UsageError

with frameworks.seeded(0):
    PAIRS = [pair for pairs in reference.preferences(6) for pair in pairs]
NAMES = "prompt_ids", "chosen_ids", "rejected_ids"
ROWS = [{name: ids.tolist() for name, ids in zip(NAMES, pair, strict=True)} for pair in PAIRS]
SPECIMENS = {specimen.name: specimen for specimen in specimens()}
HELD = dict.fromkeys(("output", "prompt", "differ", "scored"), "pass")


def results(subject):
    return {each.claim: each for each in redkey.check(subject).results}


def verdicts(batches, **facts):
    """Of the topic's claims, and of any other that is broken."""
    found = results(redkey.Batches(batches, **facts)).items()
    return {
        claim.removeprefix("preference."): each.verdict
        for claim, each in found
        if each.verdict.broken or (claim.startswith("preference.") and each.verdict != "skipped")
    }


def in_batches(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def loader(pairs=PAIRS, size=8, collate=with_completion_mask):
    return [collate(stacked(batch)) for batch in in_batches(pairs, size)]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("rejected_half_rotated", "misaligned"),
        ("reward_pairs_rotated", "misaligned"),
        ("halves_sorted_apart", "shuffled"),
        ("pairs_interleaved", "interleaved"),
        ("rejected_rows_lack_the_start_token", "start_token"),
        ("rejected_copies_chosen", "copied"),
        ("many_identical_pairs", None),
        ("pairs_cut_before_they_differ", "truncated"),
        ("preference_prompts_scored", "prompt_scored"),
        ("preference_padding_scored", "padding_scored"),
        ("completion_mask_late", "mask_late"),
        ("completion_mask_early", "mask_early"),
        ("preference_end_unscored", "end_unscored"),
    ],
)
def test_a_failure_names_its_cause(name, cause):
    with frameworks.seeded(0):
        found = results(SPECIMENS[name].build())[SPECIMENS[name].breaks]
    assert (found.verdict, found.causes) == ("fail", (f"preference.{cause}",) if cause else ())


@pytest.mark.parametrize(("count", "size"), [(48, 1), (48, 5), (2, 2)])
@pytest.mark.parametrize("collate", [with_completion_mask, padded, reference.packed])
def test_pairs_are_recognised_in_batches_of_any_size(count, size, collate):
    assert verdicts(loader(PAIRS[:count], size, collate)) == HELD


@pytest.mark.parametrize("size", [2, 8])
@pytest.mark.parametrize("answers", [1, 8])
def test_supervised_rows_are_no_pairs(size, answers):
    """They are sorted, so neighbours begin alike."""
    prompts = sorted((prompt for prompt, *_ in PAIRS), key=list)
    pairs = [(prompts[n // answers], chosen, chosen) for n, (_, chosen, _) in enumerate(PAIRS)]
    rows = stacked(pairs)[: len(pairs)]
    assert verdicts([with_completion_mask(each) for each in in_batches(rows, size)]) == {}


def test_sources_that_take_turns_are_no_pairs():
    """Each has its system prompt, which rows half a batch apart then share."""
    systems = np.arange(100, 160).reshape(2, -1)
    pairs = [
        (np.r_[systems[n % 2], prompt], *replies) for n, (prompt, *replies) in enumerate(PAIRS)
    ]
    rows = stacked(pairs)[: len(pairs)]
    assert verdicts([with_completion_mask(each) for each in in_batches(rows, 8)]) == {}


@pytest.mark.parametrize("second", [1, 2], ids=["the same", "another"])
def test_two_answers_to_each_prompt_need_a_declared_objective(second):
    rows = [row for pair in PAIRS for row in stacked([(*pair[:2], pair[second])])]
    batches = [with_completion_mask(each) for each in in_batches(rows, 8)]
    run = redkey.check(redkey.Batches(batches))
    assert not run.ok
    assert 'Declare objective="preference" if the rows are pairs' in " ".join(str(run).split())
    assert results(redkey.Batches(batches, objective="clm"))["clm.shift"].verdict == "pass"


def test_a_rejected_half_from_another_batch_is_still_recognised():
    halves = [in_batches(stacked(batch), 8) for batch in in_batches(PAIRS, 8)]
    rows = [halves[n][0] + halves[n - 1][1] for n in range(len(halves))]
    assert verdicts(list(map(padded, rows)))["prompt"] == "fail"


def test_a_shared_first_token_needs_the_marks_of_a_reply():
    batches = loader([(prompt, one, np.r_[one[0], other]) for prompt, one, other in PAIRS])
    assert verdicts(batches) == HELD | {"scored": "inconclusive"}
    assert verdicts(batches, reply=REPLY) == HELD


def test_shifted_labels_must_be_declared():
    batches = [(b["input_ids"][:, :-1], b["labels"][:, 1:]) for b in loader(collate=padded)]
    assert results(redkey.Batches(batches))["preference.scored"].causes == ("preference.shifted",)
    assert verdicts(batches, shifts=True, reply=REPLY) == HELD


def test_a_file_of_pairs_is_read_and_a_failure_names_its_row(tmp_path):
    file = tmp_path / "pairs.jsonl"
    file.write_text("\n".join(map(json.dumps, ROWS)))
    assert verdicts(redkey.recorded_batches(file).batches) == HELD
    rows = [
        {
            f"{side}_{name}": values
            for side, row in zip(("chosen", "rejected"), stacked([pair]), strict=True)
            for name, values in zip(("input_ids", "labels"), row, strict=True)
        }
        for pair in PAIRS
    ]
    rows[40]["rejected_labels"][-1] = -100
    found = results(redkey.Batches(rows, eos_id=EOS))["preference.scored"]
    assert "of the rejected side of row 41, a reply's end token is not scored" in found.message


def test_sides_of_unequal_size_fail():
    batch = {name: [row[name] for row in ROWS[:8]] for name in NAMES}
    batch["rejected_ids"].pop()
    found = results(redkey.Batches([batch]))["preference.output"]
    assert "chosen_inputs 8, rejected_inputs 7" in found.message


def test_what_is_no_pair_is_refused():
    rows = [{"input_ids": ids, "labels": labels} for ids, labels in stacked(PAIRS)]
    with pytest.raises(UsageError, match="single rows do not show which two are a pair"):
        redkey.check(redkey.Batches(rows, objective="preference"))
    unrelated = [{"input_ids": batch["input_ids"][:8]} for batch in loader()]
    with pytest.raises(UsageError, match="A batch has no labels"):
        redkey.check(redkey.Batches(unrelated))


def test_one_row_that_fills_each_batch_is_not_taken_for_pairs():
    rows = np.random.default_rng(0).integers(1000, size=(40, 1, 33)).repeat(8, axis=1)
    report = redkey.check(redkey.Batches([(x[:, :-1], x[:, 1:]) for x in rows], shifts=True))
    assert [each.claim for each in report.results if each.verdict.broken] == ["stream.advances"]

"""Which skipped claims can't apply, and so are not counted as unchecked."""

from redkey_spec.results import Result, Verdict

# How such a skip opens: the subject lacks by design what the claim is about. Any other skip
# counts, also where redkey can't tell whether the subject has a window, a cache or packed rows.
REASONS = (
    "This claim is about another kind of subject.",
    "These batches are for objective=",
    "It is about objective=",
    "An encoder reads both ways",
    "The labels are not shifted",
    "The tokenizer adds no start token.",
    "The declared split has no random tokens.",
    "It shuffles.",
    "It does not accumulate.",
    "A row without labels has no mean",
    "The window is no shorter than max_length",
    "It has no argument of integers.",
    "Its arrays have no strides.",
    "JAX's arrays can't be written to.",
    "It is declared to work in place.",
)


def applies(result: Result) -> bool:
    return result.verdict is not Verdict.SKIPPED or not result.message.startswith(REASONS)

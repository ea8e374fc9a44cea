"""The loss of every objective: the mean of -log p(label) over the scored positions."""

from redkey_spec.claims import Claim
from redkey_spec.outputs import REPEATS

_LIKELIHOOD = "GPT, section 3.1, equation 1"
_BERT = "BERT's run_pretraining.py"

OUTPUT = Claim("loss.output", "The loss is one finite number.", _LIKELIHOOD)
SHIFT = Claim(
    "loss.shift",
    "A label is scored against the logits at its own position, or one before if the loss shifts.",
    _LIKELIHOOD,
    rests_on=(OUTPUT,),
)
ROWS = Claim(
    "loss.rows",
    "A row is never scored against another row's labels.",
    _LIKELIHOOD,
    rests_on=(SHIFT,),
    despite=(SHIFT,),
)
UNSCORED = Claim(
    "loss.unscored",
    "The logits at a position that is not scored move nothing.",
    _BERT,
    rests_on=(ROWS,),
)
EVERY_TARGET = Claim(
    "loss.every_target",
    "Every scored position counts, wherever it is and whatever its class.",
    _LIKELIHOOD,
    rests_on=(UNSCORED,),
    despite=(ROWS, UNSCORED),
)
DENOMINATOR = Claim(
    "loss.denominator",
    "The sum is divided by the number of scored tokens, unless another reduction is declared.",
    f"{_BERT}; GPT's train.py takes the mean of row means",
    rests_on=(EVERY_TARGET,),
)
CROSS_ENTROPY = Claim(
    "loss.cross_entropy",
    "The loss is the cross-entropy over the scored positions, in nats.",
    _LIKELIHOOD,
    rests_on=(DENOMINATOR,),
    despite=(DENOMINATOR,),
)
STABLE = Claim(
    "loss.stable",
    "It stays so when the logits are large, or the model is confidently wrong.",
    f"{_BERT} (log_softmax)",
    rests_on=(CROSS_ENTROPY,),
    despite=(SHIFT, ROWS, UNSCORED, EVERY_TARGET, DENOMINATOR, CROSS_ENTROPY),
)
MICRO_BATCHES = Claim(
    "loss.micro_batches",
    "The losses of micro-batches add up to the loss of the whole batch.",
    _LIKELIHOOD,
    rests_on=(CROSS_ENTROPY,),
    despite=(CROSS_ENTROPY,),
)
OWN_LOGITS = Claim(
    "loss.own_logits",
    "A model's own loss is the cross-entropy of its own logits.",
    _LIKELIHOOD,
    rests_on=(REPEATS,),
)

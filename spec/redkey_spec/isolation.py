"""Batches, padding and packing save time. They must change nothing else."""

from redkey_spec.claims import Claim
from redkey_spec.outputs import NO_TRACE, VARIES
from redkey_spec.visibility import ANY_TARGET_LENGTH, BOTH_SIDES, NO_FUTURE, READS_PAST

ROWS_INDEPENDENT = Claim(
    "batch.independent",
    "A row's outputs do not depend on the tokens of other rows.",
    "Transformer, section 3 (attention stays within a sequence)",
    rests_on=(VARIES,),
)
ROW_ALONE = Claim(
    "batch.alone",
    "A row gives the same outputs anywhere in a batch as it does alone.",
    "Transformer, section 3 (attention stays within a sequence)",
    rests_on=(NO_TRACE, ROWS_INDEPENDENT, NO_FUTURE),
)
PADDING_FINITE = Claim(
    "padding.finite",
    "Outputs at real tokens stay finite under any padding.",
    "BERT's released code, modeling.py",
    rests_on=(VARIES,),
)
PADDING_UNREAD = Claim(
    "padding.unread",
    "What the padding holds changes no output at a real token.",
    "BERT's released code, modeling.py",
    rests_on=(PADDING_FINITE,),
)
PADDED_ALONE = Claim(
    "padding.alone",
    "A row gives the same outputs in a padded batch as it does alone.",
    "BERT's released code, modeling.py",
    rests_on=(PADDING_UNREAD, ROW_ALONE, ANY_TARGET_LENGTH),
)
DOCUMENTS_ISOLATED = Claim(
    "packing.isolated",
    "Documents packed into one row do not read each other.",
    "T5's released code (mesh, transformer.py)",
    rests_on=(VARIES,),
)
DOCUMENT_ALONE = Claim(
    "packing.alone",
    "A packed document gives the same outputs as it does alone.",
    "T5's released code (mesh, transformer.py)",
    rests_on=(DOCUMENTS_ISOLATED, READS_PAST, BOTH_SIDES, PADDED_ALONE),
    variants={
        "running_positions": "Positions run on from one document to the next; `forward` does not "
        "take `positions`, so it was not told to restart them."
    },
)

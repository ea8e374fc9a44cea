"""A model's parameters are those of its configuration. `configs/counts.py` has the formulas."""

import math
from collections.abc import Iterable

from redkey_spec.claim import claim
from redkey_spec.configs import counts
from redkey_spec.configs.config import Config
from redkey_spec.configs.counts import count_parts, layer, published_gap
from redkey_spec.configs.presets import PRESETS, preset
from redkey_spec.relations import Exact


def _figures() -> list[str]:
    bert = preset("bert-base")
    parts = count_parts(bert)
    embeddings = counts.count(bert) - parts["encoder layers"] - parts["pooler"]
    return [
        f"BERT-base: embeddings {embeddings:,} + {bert.layers} x {layer(bert, 'encoder'):,} "
        f"+ pooler {parts['pooler']:,} = {counts.count(bert):,}",
        f"{'':<14}{'exact':>16}  published",
        *(
            f"{name:<14}{counts.count(config):>16,}  {published:>5} ({published_gap(name):+.2%})"
            for name, (config, published) in PRESETS.items()
        ),
    ]


@claim(
    "parameters.count",
    source="BERT, section 3; GPT-2, table 2; GPT-3, table 2.1; T5, section 3.7",
    variants={
        "other_heads": "The body is as configured, under another pooler or head. BERT's 110M "
        "counts the pooler and neither pretraining head.",
        "untied_head": "The language head has a table of its own, as Flan-T5's has. A tied table "
        "that is listed twice looks the same.",
        "padded_vocabulary": "The token table is rounded up for speed, as T5's own is: it has "
        "32,128 rows for 32,100 tokens.",
    },
    figures=_figures,
)
def count(shapes: Iterable[tuple[int, ...]], config: Config) -> Exact:
    """A model has exactly the parameters that its configuration implies."""
    total, due = sum(map(math.prod, shapes)), counts.count(config)
    difference = f"{abs(total - due):,} {'more' if total > due else 'fewer'}"
    return Exact(total == due, f"It has {total:,} parameters, {difference} than the {due:,} due")

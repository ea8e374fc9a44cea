"""How many parameters a configuration has, by part."""

from redkey_spec.claims import Claim
from redkey_spec.configs import PRESETS, Config, preset


def count_parts(config: Config) -> dict[str, int]:
    """The count of each part that the model has. A tied head is the token table, and adds none."""
    layout, width = config.layout, config.width
    stacks = len(config.stacks)
    position_rows = config.max_length + layout.position_offset
    parts = {
        "token table": config.vocab_size * width,
        "position tables": stacks * position_rows * width * layout.learned_positions,
        "segment table": config.segments * width,
        "embedding norms": stacks * norm(config) * layout.embedding_norm,
        "relative biases": stacks * config.buckets * config.heads * (not layout.learned_positions),
        **{f"{stack} layers": n * layer(config, stack) for stack, n in config.stacks.items()},
        "final norms": stacks * norm(config) * layout.pre_norm,
        "pooler": dense(config, width, width) * config.pooler,
        "language head": language_head(config) * config.has_lm_head,
        "next-sentence head": dense(config, width, 2) * (config.task in ("pretraining", "nsp")),
        "task head": task_head(config),
    }
    return {part: size for part, size in parts.items() if size}


def count(config: Config) -> int:
    return sum(count_parts(config).values())


def dense(config: Config, inputs: int, outputs: int) -> int:
    return inputs * outputs + outputs * config.layout.biases


def norm(config: Config) -> int:
    """A gain for each feature, and in a layer norm a bias too."""
    return config.width * (1 + config.layout.biases)


def attention(config: Config) -> int:
    """Queries, keys and values, the output projection, and a norm."""
    width, heads = config.width, config.attention_width
    return 3 * dense(config, width, heads) + dense(config, heads, width) + norm(config)


def feed_forward(config: Config) -> int:
    """Up (twice, if gated), down, and a norm."""
    width, inner = config.width, config.inner_width
    up = dense(config, width, inner) * (1 + config.gated)
    return up + dense(config, inner, width) + norm(config)


def layer(config: Config, stack: str) -> int:
    """A decoder that has an encoder to read attends twice."""
    crosses = stack == "decoder" and "encoder" in config.stacks
    return attention(config) * (1 + crosses) + feed_forward(config)


def language_head(config: Config) -> int:
    """BERT's head has a dense layer, a norm and a bias of its own, tied or not."""
    table = 0 if config.tied else config.vocab_size * config.width
    if "decoder" in config.stacks:
        return table
    return table + dense(config, config.width, config.width) + norm(config) + config.vocab_size


def task_head(config: Config) -> int:
    if config.task == "classify" and "decoder" in config.stacks:
        return config.width * len(config.labels)  # GPT's classifier has no bias
    return dense(config, config.width, 2 if config.task == "answer" else len(config.labels))


def published_gap(name: str) -> float:
    """How far a preset's published count is from the exact one, as a share of the exact one."""
    config, published = PRESETS[name]
    return float(published[:-1]) * {"M": 1e6, "B": 1e9}[published[-1]] / count(config) - 1


def _figures() -> list[str]:
    bert = preset("bert-base")
    parts = count_parts(bert)
    embeddings = count(bert) - parts["encoder layers"] - parts["pooler"]
    return [
        f"BERT-base: embeddings {embeddings:,} + {bert.layers} x {layer(bert, 'encoder'):,} "
        f"+ pooler {parts['pooler']:,} = {count(bert):,}",
        f"{'':<14}{'exact':>16}  published",
        *(
            f"{name:<14}{count(config):>16,}  {published:>5} ({published_gap(name):+.2%})"
            for name, (config, published) in PRESETS.items()
        ),
    ]


COUNT = Claim(
    "parameters.count",
    "A model has exactly the parameters that its configuration implies.",
    "BERT, section 3; GPT-2, table 2; GPT-3, table 2.1; T5, section 3.7",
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

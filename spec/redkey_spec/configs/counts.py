"""How many parameters a configuration has, by part."""

from redkey_spec.configs.config import Config
from redkey_spec.configs.presets import PRESETS


def count_parts(config: Config) -> dict[str, int]:
    """The count of each part that the model has. A tied head is the token table, and adds none."""
    layout, width = config.layout, config.width
    stacks = len(config.stacks)
    position_table = (config.max_length + layout.position_offset) * width
    bias_table = config.buckets * config.heads
    parts = {
        "token table": config.vocab_size * width,
        "position tables": stacks * position_table * (layout.positions == "table"),
        "segment table": config.segments * width,
        "embedding norms": stacks * norm(config) * layout.embedding_norm,
        "relative biases": stacks * bias_table * (layout.positions == "relative_bias"),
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


def active(config: Config) -> int:
    """All but the experts that a token does not go to."""
    idle = config.experts - config.chosen_experts
    return count(config) - sum(config.stacks.values()) * idle * network(config)


def dense(config: Config, inputs: int, outputs: int, role: str = "") -> int:
    return inputs * outputs + outputs * config.has_bias(role)


def norm(config: Config) -> int:
    """A gain for each feature, and in a layer norm a bias too."""
    return config.width * (2 if config.layout.norm == "layer" else 1)


def sublayer_norms(config: Config) -> int:
    return norm(config) * (1 + config.layout.branch_norms)


def attention(config: Config) -> int:
    """Queries, keys and values, the output projection, and the norms."""
    width, heads = config.width, config.attention_width
    queries, output = dense(config, width, heads, "query"), dense(config, heads, width, "output")
    keys_and_values = 2 * dense(config, width, config.key_width, "key")
    head_norms = 2 * config.width_per_head * config.layout.query_key_norms
    return queries + keys_and_values + output + head_norms + sublayer_norms(config)


def network(config: Config) -> int:
    """Up (twice, if gated) and down."""
    width, inner = config.width, config.inner_width
    up = dense(config, width, inner, "up") * (1 + config.gated)
    return up + dense(config, inner, width, "down")


def feed_forward(config: Config) -> int:
    """One network, or a router and one for each expert; and the norms."""
    router = config.width * config.experts
    return router + (config.experts or 1) * network(config) + sublayer_norms(config)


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
    return dense(config, config.width, 2 if config.task == "answer" else len(config.labels), "task")


def published_gap(name: str) -> float:
    """How far a preset's published count is from the exact one, as a share of the exact one."""
    config, published = PRESETS[name]
    return float(published[:-1]) * {"M": 1e6, "B": 1e9}[published[-1]] / count(config) - 1

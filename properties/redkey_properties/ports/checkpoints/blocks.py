"""Widths that block formats accept: each row of a matrix must be a whole number of blocks."""

import math
from dataclasses import replace
from itertools import count

from redkey_spec.configs.config import Config
from redkey_spec.precision import PRECISIONS

SMALL_BLOCK = 32  # of llama.cpp's Q8_0 and Q4_0
LARGE_BLOCK = 256  # of its K-quants; also a multiple of GPTQ's and AWQ's groups


def block_of(precision: str | None) -> int:
    """How many weights may share a scale in a format of this class."""
    bits = PRECISIONS[precision].weight_bits if precision else 0
    return 1 if not bits else SMALL_BLOCK if bits == 8 else LARGE_BLOCK


def in_blocks(config: Config, block: int) -> Config:
    """The next larger model in which every matrix reads a multiple of `block` features."""
    width = _rounded_up(config.width, block)
    heads = next(heads for heads in count(config.heads) if width % heads == 0)
    head_width = _rounded_up(config.head_width, block // math.gcd(block, heads))
    if heads * head_width == width and config.attention_width != config.width:
        head_width *= 2  # it was chosen to differ from width / heads
    return replace(
        config,
        width=width,
        heads=heads,
        head_width=head_width,
        inner_width=_rounded_up(config.inner_width, block),
        score_width=config.score_width * (head_width or width // heads) // config.width_per_head,
    )


def _rounded_up(size: int, step: int) -> int:
    return math.ceil(size / step) * step

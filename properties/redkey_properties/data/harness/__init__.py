"""How the properties about training data get their batches.

- `cases` has what they are given: each batch in turn, `totals` over all, or a collator's sample.
- A `source` of batches is a `pipeline`, which is read once, or a `collator`, which is called.
  The collators are the `masker`, `batcher`, `corrupter`, `denoiser` and `pair_sampler`.
"""

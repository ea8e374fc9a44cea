"""What serves a sampler's properties.

`designs` makes logits on which each setting matters, `draws` sends them and counts what comes back,
and `expected` says what the counts may be. One `sample` serves most claims, through the `caller`.
`counts` tells whether some steps fit the draws, and `causes` looks for such steps.
"""

"""Probes for samplers.

`designs` makes logits on which each setting matters, `draws` sends them and counts what comes back,
and `expected` says what the counts may be. `distribution` judges them, and `causes` explains them.
"""

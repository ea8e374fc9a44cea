"""Checkpoints of the families that only transformers has. Importing its modules imports torch.

`suite` designs them, from the `family`'s tiny configuration and the `options` that turn out to
move its outputs.
"""

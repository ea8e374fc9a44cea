"""Holding any model against its original, at its real size.

`probe` chooses the inputs and judges them. `pair` runs both models on one, `noise` says how far
rounding may part them, and `explain` says where a departure starts and what causes it.
"""

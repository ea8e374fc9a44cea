"""Holding any model against its original, at its real size.

`numerics` has the properties, which are handed a `pair` of the two `models`. `noise` says how far
rounding may part them, by an `emulation` of it. `vocabulary` finds single tokens to try, with the
help of the `tables`. `quality` measures what a lossy copy loses. `explain` and `tally` find the
words.
"""

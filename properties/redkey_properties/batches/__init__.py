"""The batches that a pipeline really yields. Imports run down this list.

- `stream` hands each to the `tallies`, which keep what the claims need.
- `reading` draws them: from end to end of what has an index (`indexed`), or else from the start.
- `batch` is one of them, with its padding, its documents and its scored tokens worked out.
- `facts` fills in what was not declared, from the `tokenizer` and its chat `template`, and by
  `guesses` from the data. `objective` tells what the batches are for.
- `records` reads a batch's `columns` as arrays, and `edges` those that say where documents begin.
"""

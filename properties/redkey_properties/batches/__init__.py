"""One view of a batch, and how a pipeline's are read. Imports run down this list.

- `batch` is the view: its padding, its documents and its scored tokens, worked out.
- `reading` draws them: from end to end of what has an index (`indexed`), or else from the start.
- `facts` fills in what was not declared, from the `tokenizer` and its chat `template`, and by
  `guesses` from the data. `objective` tells what the batches are for, and `pairing` whether they
  hold preference pairs.
- `records` reads a batch's `columns` as arrays. `edges` reads those that say where documents begin,
  and `sides` those of a pair's chosen and rejected side.
"""

"""Files of recorded batches, read a little at a time.

`subject` makes subjects of the splits that `layout` finds, and `recording` reads a split's files
with the reader for their suffix.
"""

"""Holding a port against the reference.

An `Exhibit` is a designed checkpoint with its inputs. The port loads it (`loading`), and what it
returns becomes a `Reading`. If a reading departs, `diagnosis` alters the reference by known
`causes` until the two agree; if none does, `narrowing` finds the part that is to blame.
"""

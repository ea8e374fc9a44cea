"""The apparatus that the model probes share.

A `Scene` is the shape of an input. `Rig` stages it and runs the model; `hunt` looks for a scene
that breaks a test and narrows it down. The tests are of three kinds: a change must not be felt
(`independence`), it must be felt (`influence`), or two routes must give one answer (`agreement`).
"""

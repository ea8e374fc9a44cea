"""What the model probes share.

An `ModelCase` is the shape of an input. `ModelCaller` fills it with tokens and runs the model.
`find_counterexample` tries the cases of a `SearchSpace`, and shrinks one that breaks a rule.
Each relation has its own way to tell a violation from noise: `independence` for `Unmoved`,
`dependence` for `Moved`, and `agreement` for `Same`.
"""

"""What the properties of models share.

A `ModelCase` is the shape of an input, and `ModelCases` plans, draws and shrinks them. A property
is handed a `ModelCaller`, which fills a case with tokens, `calls` the model, and knows its `noise`.
"""

"""What serves the properties: the `flow` of a gradient, its `accumulation`, and real `steps`."""

"""Properties of a model that learns: its gradients, and its steps."""

"""The NumPy reference: operations, models, objectives and training."""

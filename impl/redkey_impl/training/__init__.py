"""Training: autograd traces the reference's own forward code, so there is no second model."""

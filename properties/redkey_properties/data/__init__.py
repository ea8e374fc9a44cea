"""Training data: the code that makes examples, and the batches that a pipeline yields."""

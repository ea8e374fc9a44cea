"""The batches that a pipeline really yields: the claims that inputs and labels alone decide."""

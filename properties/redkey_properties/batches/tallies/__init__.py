"""All that is kept of a stream of batches: counts, and the first failure of each claim."""

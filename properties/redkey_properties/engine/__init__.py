"""What every property runs on: the runner, the search by Hypothesis, the judges and diagnosis."""

"""What every probe runs on: the runner, findings, statistics and the search by Hypothesis."""

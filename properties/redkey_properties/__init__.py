"""Tries the claims: probes, statistics, the runner, planted faults, benchmarks and the lab."""

"""Tries the claims: the engine, the properties, planted faults, benchmarks and the lab."""

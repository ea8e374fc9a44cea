"""Designing checkpoints, running a port on them, and comparing its outputs."""

"""Holding a model against its original, or a port against its oracle, module by module."""

"""Probes for the claims about models."""

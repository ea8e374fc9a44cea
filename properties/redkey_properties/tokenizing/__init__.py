"""Tokenizers: their `caller`, their `cases`, their `causes`, and their properties."""

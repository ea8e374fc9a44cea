"""Models that take text: their `cases`, their `caller`, their causes and their properties."""

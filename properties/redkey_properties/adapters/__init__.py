"""Models and data from other frameworks, as subjects."""

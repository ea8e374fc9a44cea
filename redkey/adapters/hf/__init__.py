"""Models and collators of transformers, as subjects."""

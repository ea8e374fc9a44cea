"""From what the user names to subjects, each with its own imports, seed and settings."""

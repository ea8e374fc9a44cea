"""The user's own claims: defining them, loading them, and trying them."""

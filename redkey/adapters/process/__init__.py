"""Programs in any language, as subjects."""

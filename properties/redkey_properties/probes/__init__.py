"""One probe for each claim. The runner imports every module here."""

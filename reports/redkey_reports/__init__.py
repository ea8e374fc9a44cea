"""Results as pandas tables, pages and plots."""

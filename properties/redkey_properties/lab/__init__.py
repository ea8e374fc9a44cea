"""The lab: trains tiny reference models on one small grammar, to test what only training shows."""

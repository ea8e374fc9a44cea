"""Claims as pytest tests. `redkey.pytest_plugin` loads these only when they are asked for."""

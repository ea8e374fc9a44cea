"""The library: a request, from which the command and pytest start too, and `check`."""

"""The command's work in other processes, so that a hang or a crash is only a verdict."""

"""Handing a port each checkpoint, and holding what it returns beside what is due."""

"""Naming or locating the cause when a port departs from the reference."""

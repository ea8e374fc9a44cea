"""Naming or locating the cause when a subject departs from its oracle."""

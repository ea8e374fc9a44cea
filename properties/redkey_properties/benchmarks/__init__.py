"""Timings, taken by pytest-benchmark with each side in a process of its own.

To add one, write a function that yields `Benchmark`s, and put it in a `Group` in `groups`.
"""

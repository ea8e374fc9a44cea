"""Timings, taken by pytest-benchmark with each side in a process of its own.

To add a benchmark, write a function that yields `Case`s, and name it in a `Job` in `plans`.
"""

"""What is particular to attention. `floats` has what any function of float arrays needs.

- A `case` describes inputs, `cases` says which are tried, and the `caller` hands them over.
- `limits` finds the shapes that the function refuses.
- `grids` measures who reads whom, and `backward` takes the gradients.
- `explain` tries the `causes` on a failure.
"""

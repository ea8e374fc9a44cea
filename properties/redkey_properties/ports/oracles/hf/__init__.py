"""transformers as an oracle. Importing its modules imports torch.

- `oracle` runs a `blueprint` with its weights, in the `arithmetic` of any precision.
- `causes` build the known mistakes into its settings, which are its `fields`, or into its `sites`.
"""

"""The `caller` lists the tensors. `explain` and `quantised` say why there are so many."""

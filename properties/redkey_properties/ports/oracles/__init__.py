"""What computes the right outputs, in any precision and with any known fault."""

"""Files of recorded batches, read a little at a time: `subject` chooses a reader by the suffix."""

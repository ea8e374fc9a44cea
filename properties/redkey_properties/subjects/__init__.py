"""What can be checked: a user's plain functions, with a few declared facts."""

"""The built-in reference against every claim, the way that a user's own test file would do it."""

import redkey

test_reference = redkey.tests(strict=True)

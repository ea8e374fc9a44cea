"""The suite, tried on planted faults and honest variations."""

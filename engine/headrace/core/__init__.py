"""The step loop, and what crosses its boundary."""

"""What the host decides about sampling: defaults, and where an answer ends."""

"""Decodes clients' files within limits, in processes whose crash harms nothing else. It imports no torch."""

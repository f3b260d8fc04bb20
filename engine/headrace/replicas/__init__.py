"""Several engines behind one socket. The router imports no torch."""

"""Processes on this machine and on others: starting them, finding them, and trusting them. No torch."""

"""Runs llguidance in processes of its own, so that no client's grammar can crash or stall the engine."""

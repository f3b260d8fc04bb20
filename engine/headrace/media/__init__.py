"""Turns images and audio into embeddings, beside the step loop."""

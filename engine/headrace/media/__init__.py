"""Turns a request's images and audio into prompt embeddings, on a thread beside the step loop.

`ImageTower` and `AudioTower` take a request, and return one that has embeddings in place of its media.
"""

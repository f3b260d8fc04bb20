"""Logs, dumps and traces of requests."""

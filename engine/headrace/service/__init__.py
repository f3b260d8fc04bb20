"""The engine in a process of its own, shared by the front ends of one server."""

"""The parts of `costly.py`."""

"""Timing beside peers: `python -m convops bench`."""

"""The commands of `python -m convops`."""

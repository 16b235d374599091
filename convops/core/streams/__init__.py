"""Beneath `convops.stream`: what a layer remembers, which stream a call belongs to, and recomputation."""

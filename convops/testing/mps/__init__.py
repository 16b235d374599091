"""A stand-in for Metal: the shipped shaders, compiled as C++ and run on the CPU with every access checked."""

from convops.testing.mps.device import StandIn

__all__ = ["StandIn"]

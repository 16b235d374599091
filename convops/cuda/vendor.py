"""How ATen is called on CUDA, where it runs cuDNN."""

from convops import aten

FAMILY = aten.family(aten.Policy())

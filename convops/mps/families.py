"""The MPS kernel families, in order of preference."""

from convops.mps import causal, conv, vendor

FAMILIES = (*causal.FAMILIES, conv.DEPTHWISE, vendor.ATEN, conv.DIRECT, vendor.HOST)

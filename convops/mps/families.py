"""The MPS kernel families, in order of preference."""

from convops.fallback import aten
from convops.mps import causal, conv, vendor

_FAMILIES = (*causal.FAMILIES, conv.DEPTHWISE, vendor.ATEN, conv.DIRECT, vendor.HOST)
FAMILIES = (*_FAMILIES, aten.joint_backward(vendor.POLICY, _FAMILIES))

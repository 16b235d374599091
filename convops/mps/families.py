"""The MPS kernel families, in order of preference."""

from convops.fallback import aten
from convops.mps import backward, causal, conv, update, vendor

_CAUSAL = (*causal.FAMILIES, update.FAMILY)
_FAMILIES = (*_CAUSAL, conv.DEPTHWISE, backward.DEPTHWISE, vendor.ATEN, conv.DIRECT, vendor.HOST)
FAMILIES = (*_FAMILIES, aten.joint_backward(vendor.POLICY, _FAMILIES))

"""The MPS kernel families, in order of preference."""

from convops.fallback import aten, fft
from convops.mps import backward, causal, conv, update, vendor
from convops.mps.trial import on_trial

_FIRST = on_trial(*causal.FAMILIES, update.FAMILY, conv.DEPTHWISE, backward.DEPTHWISE)
_FAMILIES = (*_FIRST, vendor.ATEN, *on_trial(conv.DIRECT), vendor.HOST, fft.FAMILY)
FAMILIES = (*_FAMILIES, aten.joint_backward(vendor.POLICY, _FAMILIES))

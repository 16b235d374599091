"""Exported programs name these schemas. A change may only append arguments that have defaults."""

from expecttest import assert_expected_inline

from convops.core import torch_private
from tests.overloads import OPS


def test_schemas_are_frozen():
    assert_expected_inline(
        "\n".join(str(torch_private.schema(op)) for op in OPS),
        """\
convops::causal_backward(Tensor grad_output, Tensor? grad_final_state, Tensor input, Tensor weight, Tensor? bias, Tensor? initial_state, Tensor? cu_seqlens, Tensor? seq_idx, SymInt dilation, str? activation) -> (Tensor, Tensor, Tensor, Tensor)
convops::causal_conv1d(Tensor input, Tensor weight, Tensor? bias=None, *, SymInt dilation=1, str? activation=None, Tensor? initial_state=None, bool return_final_state=False, Tensor? cu_seqlens=None, Tensor? seq_idx=None) -> (Tensor, Tensor)
convops::causal_conv1d_update(Tensor input, Tensor(a!) state, Tensor weight, Tensor? bias=None, *, SymInt dilation=1, str? activation=None, Tensor? state_indices=None, Tensor? cache_seqlens=None) -> Tensor
convops::causal_forward(Tensor input, Tensor weight, Tensor? bias, Tensor? initial_state, Tensor? cu_seqlens, Tensor? seq_idx, SymInt dilation, str? activation, bool return_final_state) -> (Tensor, Tensor)
convops::causal_update(Tensor input, Tensor(a!) state, Tensor weight, Tensor? bias, Tensor? state_indices, Tensor? cache_seqlens, SymInt dilation, str? activation) -> Tensor
convops::conv1d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[1] stride=[1], SymInt[1] padding=[0], SymInt[1] dilation=[1], SymInt groups=1, *, SymInt[]? padding_after=None, str padding_mode="zeros", Tensor? residual=None, str? activation=None, float negative_slope=0.01, bool? channels_last=None) -> Tensor
convops::conv1d.padding(Tensor input, Tensor weight, Tensor? bias=None, SymInt[1] stride=[1], str padding="valid", SymInt[1] dilation=[1], SymInt groups=1, *, str padding_mode="zeros", Tensor? residual=None, str? activation=None, float negative_slope=0.01, bool? channels_last=None) -> Tensor
convops::conv2d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[2] stride=[1, 1], SymInt[2] padding=[0, 0], SymInt[2] dilation=[1, 1], SymInt groups=1, *, SymInt[]? padding_after=None, str padding_mode="zeros", Tensor? residual=None, str? activation=None, float negative_slope=0.01, bool? channels_last=None) -> Tensor
convops::conv2d.padding(Tensor input, Tensor weight, Tensor? bias=None, SymInt[2] stride=[1, 1], str padding="valid", SymInt[2] dilation=[1, 1], SymInt groups=1, *, str padding_mode="zeros", Tensor? residual=None, str? activation=None, float negative_slope=0.01, bool? channels_last=None) -> Tensor
convops::conv3d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[3] stride=[1, 1, 1], SymInt[3] padding=[0, 0, 0], SymInt[3] dilation=[1, 1, 1], SymInt groups=1, *, SymInt[]? padding_after=None, str padding_mode="zeros", Tensor? residual=None, str? activation=None, float negative_slope=0.01, bool? channels_last=None) -> Tensor
convops::conv3d.padding(Tensor input, Tensor weight, Tensor? bias=None, SymInt[3] stride=[1, 1, 1], str padding="valid", SymInt[3] dilation=[1, 1, 1], SymInt groups=1, *, str padding_mode="zeros", Tensor? residual=None, str? activation=None, float negative_slope=0.01, bool? channels_last=None) -> Tensor
convops::conv_adjoint(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, SymInt[] size, SymInt[] stride, SymInt[] offset, SymInt[] dilation, SymInt groups, bool channels_last, str? activation, float negative_slope) -> Tensor
convops::conv_backward(Tensor grad_output, Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] offset, SymInt[] dilation, SymInt groups, str? activation, float negative_slope, bool[3] output_mask) -> (Tensor, Tensor, Tensor)
convops::conv_forward(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, SymInt[] size, SymInt[] stride, SymInt[] offset, SymInt[] dilation, SymInt groups, bool channels_last, str? activation, float negative_slope) -> Tensor
convops::conv_transpose1d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[1] stride=[1], SymInt[1] padding=[0], SymInt[1] output_padding=[0], SymInt groups=1, SymInt[1] dilation=[1], *, SymInt[]? padding_after=None, Tensor? residual=None, str? activation=None, float negative_slope=0.01, bool? channels_last=None) -> Tensor
convops::conv_transpose1d.padding(Tensor input, Tensor weight, Tensor? bias=None, SymInt[1] stride=[1], str padding="valid", SymInt[1] output_padding=[0], SymInt groups=1, SymInt[1] dilation=[1], *, Tensor? residual=None, str? activation=None, float negative_slope=0.01, bool? channels_last=None) -> Tensor
convops::conv_transpose2d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[2] stride=[1, 1], SymInt[2] padding=[0, 0], SymInt[2] output_padding=[0, 0], SymInt groups=1, SymInt[2] dilation=[1, 1], *, SymInt[]? padding_after=None, Tensor? residual=None, str? activation=None, float negative_slope=0.01, bool? channels_last=None) -> Tensor
convops::conv_transpose2d.padding(Tensor input, Tensor weight, Tensor? bias=None, SymInt[2] stride=[1, 1], str padding="valid", SymInt[2] output_padding=[0, 0], SymInt groups=1, SymInt[2] dilation=[1, 1], *, Tensor? residual=None, str? activation=None, float negative_slope=0.01, bool? channels_last=None) -> Tensor
convops::conv_transpose3d(Tensor input, Tensor weight, Tensor? bias=None, SymInt[3] stride=[1, 1, 1], SymInt[3] padding=[0, 0, 0], SymInt[3] output_padding=[0, 0, 0], SymInt groups=1, SymInt[3] dilation=[1, 1, 1], *, SymInt[]? padding_after=None, Tensor? residual=None, str? activation=None, float negative_slope=0.01, bool? channels_last=None) -> Tensor
convops::conv_transpose3d.padding(Tensor input, Tensor weight, Tensor? bias=None, SymInt[3] stride=[1, 1, 1], str padding="valid", SymInt[3] output_padding=[0, 0, 0], SymInt groups=1, SymInt[3] dilation=[1, 1, 1], *, Tensor? residual=None, str? activation=None, float negative_slope=0.01, bool? channels_last=None) -> Tensor
convops::conv_weight_grad(Tensor input, Tensor grad_output, SymInt[] size, SymInt[] stride, SymInt[] offset, SymInt[] dilation, SymInt groups, bool channels_last, ScalarType dtype) -> Tensor
convops::fft_conv1d(Tensor input, Tensor weight, *, bool circular=False, Tensor? pre_gate=None, Tensor? post_gate=None) -> Tensor""",
    )

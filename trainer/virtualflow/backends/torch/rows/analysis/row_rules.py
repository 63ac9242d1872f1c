"""The rules for ATen operations that have rows among their inputs.

A rule says only whether the operation keeps rows apart. The two traces show where the rows are in its outputs, and
they show any use of two rows at once, as in an outer product, since such an output has two axes that grow.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from virtualflow.backends.torch.rows.analysis.kinds import (
    CrossesRows,
    Kind,
    Partial,
    RowNumbers,
    Rows,
    Rule,
    Shared,
    Use,
    aligned,
    reduced,
    require,
)
from virtualflow.backends.torch.rows.analysis.trace import Sized
from virtualflow.backends.torch.rows.division import Form

RULES: dict[str, Rule] = {}

COPIES = ["alias", "detach", "clone", "_to_copy", "contiguous", "lift_fresh_copy"]
RESHAPES = ["view", "_unsafe_view", "_reshape_alias", "reshape", "unsqueeze", "squeeze"]
TRANSPOSES = ["t", "transpose", "permute"]
LIKES = ["zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like", "randint_like"]
_FILLS = "zeros", "ones", "empty", "full", "empty_strided"
FACTORIES = [*_FILLS, *(f"new_{name}" for name in _FILLS), "rand", "randn", "randint", "normal"]


def rule(names: str | list[str]) -> Callable[[Rule], Rule]:
    """Returns a decorator that makes a function the rule for these operations."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split() if isinstance(names, str) else names, function))
        return function

    return register


@rule([*COPIES, *TRANSPOSES, *LIKES])
@rule(
    """copy fill zero masked_fill where bernoulli uniform normal exponential poisson _standard_gamma native_dropout
    native_dropout_backward hardswish hardsigmoid hardtanh leaky_relu elu celu mish softplus softshrink hardshrink
    log_sigmoid_forward _prelu_kernel rrelu_with_noise floor_divide rsub complex polar view_as_real view_as_complex
    threshold hardtanh_backward leaky_relu_backward elu_backward softplus_backward __and__ __or__ __iand__ __ior__ stack
    _conj eq ne lt le gt ge"""
)
def pointwise(use: Use) -> Kind:
    require(not use.sizes)
    return aligned(use.operands)


@rule(RESHAPES)
def _reshape(use: Use) -> Kind:
    source, [shape], [axis] = use["self"], use.shapes, use.axes
    rows = aligned([source])
    if use.name == "squeeze" and (use.fewest_rows < 2 or rows.selection is not None):
        require(rows.length > rows.count or not source.has_rows_in(use["dim"]))  # One row would lose that axis.
    if axis is None or axis < 0 or not math.prod(shape):
        raise CrossesRows
    inner, rest = divmod(rows.inner * math.prod(source.shape[source.axis + 1 :]), math.prod(shape[axis + 1 :]))
    require(not rest and shape[axis] % (inner * rows.count) == 0)
    return replace(rows, length=shape[axis], inner=inner)


@rule("expand")
def _expand(use: Use) -> Kind:
    return aligned(use.operands)


@rule("repeat")
def _repeat(use: Use) -> Kind:
    require(not use.sizes)
    source = use["self"]
    return replace(aligned([source]), length=use.shapes[0][source.axis - source.rank])


@rule("cat")
def _cat(use: Use) -> Kind:
    pieces = [each for each in use["tensors"] if each.shape != (0,)]
    if not any(each.has_rows_in(use["dim"]) for each in pieces):
        return aligned(pieces)
    # One batch after another, as of real and generated images, is laid out like a flattened (2, rows).
    require(all(each.has_rows for each in pieces))
    length = use.shapes[0][use["dim"]]
    return aligned(replace(each, kind=replace(each.kind, length=length)) for each in pieces)


@rule("slice split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _cut(use: Use) -> Kind:
    rows = aligned(use.operands)
    if not use["self"].has_rows_in(use["dim"]):
        require(not use.sizes)
        return rows
    if use.name == "slice":
        require(use["step"] == 1)
        to_the_end = use["end"] is None or (isinstance(use["end"], int) and use["end"] >= 2**62)
        bounds = [use["start"] or None, None if to_the_end else use["end"]]
    else:
        bounds = use["split_sizes"] or [use["split_size"]]
    for bound in filter(None, bounds):
        require(isinstance(bound, Sized) and bound.power == 1 and bound.value % (rows.count * rows.inner) == 0)
    return replace(rows, length=use.shapes[0][use["dim"]])


@rule(
    """select unbind flip roll cumsum cumprod cummax cummin logcumsumexp _softmax _safe_softmax _log_softmax
    _softmax_backward_data _log_softmax_backward_data sort topk kthvalue median mode argmax argmin prod logsumexp
    linalg_vector_norm norm var std var_mean std_mean count_nonzero glu unfold diagonal linalg_cross _fft_r2c
    _fft_c2r _fft_c2c"""
)
def along(use: Use) -> Kind:
    """The operation works along the axes that its arguments name, or else along all."""
    named = [use[key] for key in ("dim", "dims", "dimension", "dim1", "dim2") if key in use.args] or [None]
    require(not any(each.has_rows_in(dims) for each in use.operands for dims in named))
    return pointwise(use)


@rule("sum nansum mean")
def _sum(use: Use) -> Kind:
    if not use["self"].has_rows_in(use["dim"]):
        return along(use)
    return reduced(use, aligned(use.operands), "mean" if use.name == "mean" else "sum")


@rule("max min amax amin any all")
def _extreme(use: Use) -> Kind:
    if "other" in use.args:
        return pointwise(use)
    if not use["self"].has_rows_in(use["dim"]):
        return along(use)
    # The gradient would have to find the node that has won, and the maximum of an empty selection is an error.
    require(not use["self"].requires_grad and len(use.shapes) == 1 and aligned(use.operands).selection is None)
    return Partial(Form.EXTREME)


@rule(
    """mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits
    multi_margin_loss"""
)
def _loss(use: Use) -> Kind:
    require(use.name != "multi_margin_loss" or (use["self"].axis, use["self"].rank) == (0, 2))
    require(not use.sizes)
    return reduced(use, aligned(use.operands), ("none", "mean", "sum")[use["reduction"]])


@rule("mm bmm mv dot addmm baddbmm addmv")
def _product(use: Use) -> Kind:
    require(not use.sizes)
    left, rows = use.operands[-2], aligned(use.operands)
    if not left.has_rows_in(-1):
        return rows
    require(len(use.operands) == 2)
    return Partial(Form.SUM)


@rule("convolution native_group_norm")
def _per_image(use: Use) -> Kind:
    images, *weights = use.operands
    require(images.has_rows_in(0) and all(isinstance(each.kind, Shared) for each in weights))
    require(len(use.sizes) == (use.name == "native_group_norm"))
    return aligned([images])


@rule("convolution_backward")
def _input_gradient(use: Use) -> Kind:
    require(use["grad_output"].has_rows_in(0) and not use["weight"].has_rows)
    return pointwise(use)  # The weights' gradients have no axis that grows, so they count as crossed.


@rule("slice_backward select_backward")
def _padded_gradient(use: Use) -> Kind:
    require(use["dim"] % len(use.shapes[0]) != use.axes[0] and len(use.sizes) == 1)
    return aligned(use.operands)


@rule("native_layer_norm _fused_rms_norm")
def _layer_norm(use: Use) -> Kind:
    return _on_last_axes(use, len(use["normalized_shape"]))


@rule("constant_pad_nd")
def _pad(use: Use) -> Kind:
    from_end = use["self"].rank - 1 - use["self"].axis
    require(not any(use["pad"][2 * from_end : 2 * from_end + 2]))
    return pointwise(use)


def _on_last_axes(use: Use, count: int) -> Kind:
    require(all(each.axis is not None and each.axis < each.rank - count for each in use.operands if each.has_rows))
    return pointwise(use)


_LAST_AXES = {
    1: """reflection_pad1d replication_pad1d upsample_nearest1d upsample_linear1d _upsample_nearest_exact1d multinomial
        _sample_dirichlet _cdist_forward _euclidean_dist""",
    2: """tril triu max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d max_unpool2d
        reflection_pad2d replication_pad2d upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d
        upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa col2im linalg_cholesky_ex linalg_inv_ex
        linalg_solve_triangular _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
        _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention""",
    3: """max_pool3d_with_indices avg_pool3d _adaptive_avg_pool3d adaptive_max_pool3d reflection_pad3d replication_pad3d
        upsample_nearest3d upsample_trilinear3d pixel_shuffle pixel_unshuffle channel_shuffle im2col grid_sampler_2d""",
}
for _count, _names in _LAST_AXES.items():
    rule(_names)(lambda use, count=_count: _on_last_axes(use, count))  # type: ignore[misc]


def made_for_rows(use: Use) -> Kind:
    """Returns the kind of a tensor that is made with the number of rows in its shape, from nothing that has rows."""
    [shape], [axis] = use.shapes, use.axes
    if axis is None or axis < 0 or shape[axis] % use.rows:
        raise CrossesRows
    if use.name == "arange":
        require(not use["start"] and use["step"] in (None, 1) and shape[axis] == use.rows)
        return RowNumbers()
    require(use.name in (*FACTORIES, "expand", "repeat"))
    scalars = [value for key, value in use.args.items() if key not in ("size", "stride", "repeats")]
    require(not any(isinstance(each, Sized) for each in scalars))
    return Rows(shape[axis], use.rows, shape[axis] // use.rows)

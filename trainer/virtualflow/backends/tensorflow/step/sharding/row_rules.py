"""The rules that follow the batch axis through TensorFlow's operations.

Each rule takes an operation and the kinds of its inputs, and returns the kind of its outputs or raises `CrossesRows`.
An operation that has no rule is given the whole batch, so a missing rule costs time and never changes a result.
"""

import string
from collections.abc import Callable, Sequence
from dataclasses import replace

import tensorflow as tf

from virtualflow.backends.tensorflow.step.sharding.kinds import (
    IN_ORDER,
    Averaged,
    CrossesRows,
    Kind,
    Opaque,
    Order,
    Replicated,
    RowIndexes,
    Sharded,
    Sizes,
    Summed,
    are_replicated,
    axes,
    rank,
    require,
    static,
)
from virtualflow.backends.tensorflow.step.sharding.size_rules import known_entries, sharded_by

Kinds = Sequence[Kind]
Rule = Callable[[tf.Operation, Kinds], Kind]

RULES: dict[str, Rule] = {}

_IN_BLOCKS = Order(shuffle="blocks")


def _rule(types: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(types.split(), rule))
        return rule

    return register


def _sharded(kind: Kind) -> Sharded:
    if not isinstance(kind, Sharded):
        raise CrossesRows
    return kind


def _only(kinds: Kinds, place: int = 0) -> Sharded:
    """Returns the kind of the input at `place`, which must be the only one that is not replicated."""
    require(are_replicated(kind for index, kind in enumerate(kinds) if index != place))
    return _sharded(kinds[place])


def _common(kinds: Kinds) -> Sharded:
    require(all(kind == kinds[0] for kind in kinds))
    return _sharded(kinds[0])


def _summed(op: tf.Operation) -> Kind:
    """Returns `Summed` if the shape is known, because a node that has no rows must add zeros of that shape."""
    require(op.outputs[0].shape.is_fully_defined())
    return Summed()


def _without(kind: Sharded, removed: Sequence[int]) -> Sharded:
    require(kind.axis not in removed)
    return replace(kind, axis=kind.axis - sum(axis < kind.axis for axis in removed))


def _with(kind: Sharded, added: int) -> Sharded:
    return replace(kind, axis=kind.axis + (added <= kind.axis))


@_rule(
    "Abs Acos Acosh Angle Asin Asinh Atan Atanh BesselI0 BesselI0e BesselI1 BesselI1e Bitcast Bucketize Ceil "
    "CheckNumerics ComplexAbs Conj Cos Cosh Digamma Elu Erf Erfc Erfinv Exp Expm1 Floor Imag Inv Invert IsFinite IsInf "
    "IsNan LeakyRelu Lgamma Log Log1p LogicalNot Ndtri Neg OnesLike PreventGradient Real Reciprocal Relu Relu6 Rint "
    "Round Rsqrt Selu Sigmoid Sign Sin Sinh Snapshot Softplus Softsign Sqrt Square StopGradient Tan Tanh ZerosLike "
    "FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars AsString StaticRegexFullMatch StaticRegexReplace StringLength "
    "StringLower StringStrip StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper"
)
def _unary(op: tf.Operation, kinds: Kinds) -> Kind:
    return _only(kinds)


@_rule("Identity Cast")
def _copy(op: tf.Operation, kinds: Kinds) -> Kind:
    if isinstance(kinds[0], RowIndexes):
        require(op.outputs[0].dtype.is_integer)
    return kinds[0] if isinstance(kinds[0], RowIndexes) or kinds[0] is Opaque.COMPONENT else _only(kinds)


@_rule("EnsureShape")
def _ensure_shape(op: tf.Operation, kinds: Kinds) -> Kind:
    kind = _only(kinds)
    require(op.outputs[0].shape[kind.axis] is None)
    return kind


@_rule("LookupTableFindV2")
def _look_up(op: tf.Operation, kinds: Kinds) -> Kind:
    return _only(kinds, 1)


@_rule(
    "Add AddN AddV2 ApproximateEqual Atan2 Betainc BitwiseAnd BitwiseOr BitwiseXor ClipByValue Complex Div DivNoNan "
    "Equal FloorDiv FloorMod Greater GreaterEqual Igamma Igammac LeftShift Less LessEqual LogicalAnd LogicalOr Maximum "
    "Minimum Mod Mul MulNoNan NextAfter NotEqual Polygamma Pow RealDiv RightShift SelectV2 SquaredDifference "
    "StringJoin Sub TruncateDiv TruncateMod Xdivy Xlog1py Xlogy Zeta"
)
def _broadcasting(op: tf.Operation, kinds: Kinds) -> Kind:
    """Shapes line up at their ends, and whatever is replicated must be the same for every row."""
    pairs = [(tensor, kind) for tensor, kind in zip(op.inputs, kinds, strict=True) if tensor.shape.rank != 0]
    require(are_replicated(kind for tensor, kind in zip(op.inputs, kinds, strict=True) if tensor.shape.rank == 0))
    if len(pairs) == 1:
        return _sharded(pairs[0][1])
    most = max(rank(tensor) for tensor, _ in pairs)
    own = [(rank(tensor), _sharded(kind)) for tensor, kind in pairs if not isinstance(kind, Replicated)]
    result = _common([replace(kind, axis=kind.axis + most - length) for length, kind in own])
    for tensor in (tensor for tensor, kind in pairs if isinstance(kind, Replicated)):
        axis = result.axis - most + rank(tensor)
        require(axis < 0 or tensor.shape[axis] == 1)
    return result


@_rule("Select")
def _select(op: tf.Operation, kinds: Kinds) -> Kind:
    return _common(kinds[1:] if op.inputs[0].shape.rank == 0 and isinstance(kinds[0], Replicated) else kinds)


@_rule(
    "AvgPool AvgPool3D Conv Conv2D Conv3D DepthToSpace DepthwiseConv2dNative Dilation2D ExtractImagePatches "
    "ExtractVolumePatches LRN MaxPool MaxPool3D MaxPoolV2 ResizeArea ResizeBicubic ResizeBilinear "
    "ResizeNearestNeighbor ScaleAndTranslate SpaceToDepth StatelessMultinomial"
)
def _on_images(op: tf.Operation, kinds: Kinds) -> Kind:
    require(_only(kinds).axis == 0)
    return kinds[0]


@_rule("ImageProjectiveTransformV3")
def _transform_images(op: tf.Operation, kinds: Kinds) -> Kind:
    require(kinds[1] == kinds[0] or (isinstance(kinds[1], Replicated) and op.inputs[1].shape[0] == 1))
    return _on_images(op, [kinds[0], *kinds[2:]])


@_rule("Conv2DBackpropInput Conv3DBackpropInputV2")
def _transposed_convolution(op: tf.Operation, kinds: Kinds) -> Kind:
    require(_only([kinds[2], kinds[1]]) == sharded_by(kinds[0]) and sharded_by(kinds[0]).axis == 0)
    return kinds[2]


@_rule("SpaceToBatchND BatchToSpaceND")
def _dilation(op: tf.Operation, kinds: Kinds) -> Kind:
    before, after = (IN_ORDER, _IN_BLOCKS) if op.type == "SpaceToBatchND" else (_IN_BLOCKS, IN_ORDER)
    require(_only(kinds) == Sharded(0, before))
    return Sharded(0, after)


def _on_last_axes(count: int) -> Rule:
    def rule(op: tf.Operation, kinds: Kinds) -> Kind:
        require(_only(kinds).axis < rank(op.inputs[0]) - count)
        return kinds[0]

    return rule


_rule("Softmax LogSoftmax TopKV2 NthElement FFT IFFT RFFT IRFFT RGBToHSV HSVToRGB AdjustHue AdjustSaturation")(
    _on_last_axes(1)
)
_rule(
    "Cholesky FFT2D IFFT2D RFFT2D IRFFT2D LogMatrixDeterminant MatrixBandPart MatrixDeterminant MatrixDiagPartV3 "
    "MatrixInverse"
)(_on_last_axes(2))
_rule("AdjustContrastv2")(_on_last_axes(3))


@_rule("BiasAdd")
def _add_bias(op: tf.Operation, kinds: Kinds) -> Kind:
    channels = 1 if op.get_attr("data_format") == b"NCHW" else rank(op.inputs[0]) - 1
    require(_only(kinds).axis != channels)
    return kinds[0]


@_rule("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits InTopKV2 LowerBound UpperBound")
def _row_by_row(op: tf.Operation, kinds: Kinds) -> Kind:
    require(_common(kinds[:2]).axis == 0 and are_replicated(kinds[2:]))
    return kinds[0]


@_rule("Sum Mean Max Min Prod All Any EuclideanNorm ArgMax ArgMin")
def _reduce(op: tf.Operation, kinds: Kinds) -> Kind:
    kind, reduced = _only(kinds), axes(op.inputs[1], rank(op.inputs[0]))
    if kind.axis not in reduced:
        return kind if rank(op.outputs[0]) == rank(op.inputs[0]) else _without(kind, reduced)
    if op.type == "Mean" and kind.order.selection is None and op.outputs[0].dtype.is_floating:
        require(op.outputs[0].shape.is_fully_defined())
        return Averaged()
    require(op.type == "Sum")
    return _summed(op)


@_rule("L2Loss")
def _sum_of_squares(op: tf.Operation, kinds: Kinds) -> Kind:
    _only(kinds)
    return Summed()


@_rule("UnsortedSegmentSum ScatterNd")
def _scatter(op: tf.Operation, kinds: Kinds) -> Kind:
    require(_common(kinds[:2]).axis == 0 and are_replicated(kinds[2:]))
    require(op.type != "ScatterNd" or rank(op.inputs[0]) > 1)
    return _summed(op)


@_rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll SplitV")
def _along_axes(op: tf.Operation, kinds: Kinds) -> Kind:
    require(_only(kinds).axis not in axes(op.inputs[-1], rank(op.inputs[0])))
    return kinds[0]


@_rule("Split")
def _split(op: tf.Operation, kinds: Kinds) -> Kind:
    require(_only(kinds, 1).axis not in axes(op.inputs[0], rank(op.inputs[1])))
    return kinds[1]


@_rule("ReverseSequence")
def _reverse_sequence(op: tf.Operation, kinds: Kinds) -> Kind:
    require(_sharded(kinds[0]).axis == op.get_attr("batch_dim") and kinds[1] == replace(_sharded(kinds[0]), axis=0))
    return kinds[0]


def _beside_indexes(op: tf.Operation, kinds: Kinds, axis: int) -> Kind:
    """Follows an operation that adds further columns to indexes of rows."""
    first = kinds[0]
    assert isinstance(first, RowIndexes)
    require(axis == 1 and rank(op.outputs[0]) == 2 and all(kind == Sharded(0, first.order) for kind in kinds[1:]))
    return first


@_rule("ConcatV2")
def _concatenate(op: tf.Operation, kinds: Kinds) -> Kind:
    [axis] = axes(op.inputs[-1], rank(op.outputs[0]))
    if isinstance(kinds[0], RowIndexes):
        return _beside_indexes(op, kinds[:-1], axis)
    kind = _common(kinds[:-1])
    if axis != kind.axis:
        return kind
    require(kind.order == IN_ORDER)
    return Sharded(axis, Order(shuffle=f"{len(kinds) - 1} joined"))


@_rule("Pack")
def _stack(op: tf.Operation, kinds: Kinds) -> Kind:
    [axis] = axes(op.get_attr("axis"), rank(op.outputs[0]))
    return _beside_indexes(op, kinds, axis) if isinstance(kinds[0], RowIndexes) else _with(_common(kinds), axis)


@_rule("Unpack")
def _unstack(op: tf.Operation, kinds: Kinds) -> Kind:
    return _without(_only(kinds), axes(op.get_attr("axis"), rank(op.inputs[0])))


@_rule("ExpandDims")
def _expand(op: tf.Operation, kinds: Kinds) -> Kind:
    [axis] = axes(op.inputs[1], rank(op.outputs[0]))
    if isinstance(kinds[0], RowIndexes):
        return _beside_indexes(op, kinds[:1], axis)
    return _with(_only(kinds), axis)


@_rule("Squeeze")
def _squeeze(op: tf.Operation, kinds: Kinds) -> Kind:
    removed = axes(op.get_attr("squeeze_dims"), rank(op.inputs[0]))
    require(removed)  # Without axes, it would drop that of a node's only row.
    return kinds[0] if isinstance(kinds[0], RowIndexes) and removed == [1] else _without(_only(kinds), removed)


@_rule("OneHot")
def _one_hot(op: tf.Operation, kinds: Kinds) -> Kind:
    return _with(_only(kinds), *axes(op.get_attr("axis"), rank(op.outputs[0])))


@_rule("Transpose ConjugateTranspose")
def _transpose(op: tf.Operation, kinds: Kinds) -> Kind:
    kind = _only(kinds)
    return replace(kind, axis=axes(op.inputs[1], rank(op.inputs[0])).index(kind.axis))


@_rule("Pad PadV2 MirrorPad")
def _pad(op: tf.Operation, kinds: Kinds) -> Kind:
    kind = _only(kinds)
    require(known_entries(op.inputs[1])[2 * kind.axis : 2 * kind.axis + 2] == [0, 0])
    return kind


@_rule("Slice")
def _slice(op: tf.Operation, kinds: Kinds) -> Kind:
    kind = _only(kinds)
    require(known_entries(op.inputs[1])[kind.axis] == 0 and known_entries(op.inputs[2])[kind.axis] == -1)
    return kind


@_rule("StridedSlice")
def _strided_slice(op: tf.Operation, kinds: Kinds) -> Kind:
    kind, strides = _only(kinds), known_entries(op.inputs[3])

    def has(mask: str, index: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> index & 1)

    named = sum(not (has("new_axis", index) or has("ellipsis", index)) for index in range(len(strides)))
    axis, shift = 0, 0
    for index, stride in enumerate(strides):
        if has("ellipsis", index):
            axis += rank(op.inputs[0]) - named
        elif has("new_axis", index):
            shift += 1
        elif axis == kind.axis:
            require(has("begin", index) and has("end", index) and stride == 1 and not has("shrink_axis", index))
            break
        else:
            axis, shift = axis + 1, shift - has("shrink_axis", index)
        if axis > kind.axis:
            break
    return replace(kind, axis=kind.axis + shift)


@_rule("Reshape")
def _reshape(op: tf.Operation, kinds: Kinds) -> Kind:
    """Rows stay apart if as many elements lie before their axis as did, and each takes whole entries along it."""
    kind, source, output = _sharded(kinds[0]), op.inputs[0], op.outputs[0]
    require(rank(source) and rank(output))
    if isinstance(kinds[1], Replicated):
        entries = known_entries(op.inputs[1])
        require(-1 in entries)
        axis = entries.index(-1)
    else:
        require(sharded_by(kinds[1]).order == kind.order)
        axis = sharded_by(kinds[1]).axis
    before = source.shape[: kind.axis].num_elements()
    require(before is not None and before == output.shape[:axis].num_elements())
    after, entry = source.shape[kind.axis + 1 :].num_elements(), output.shape[axis + 1 :].num_elements()
    if not (kind.width and after and entry):
        return Sharded(axis, kind.order)  # If it did merge rows, it would fail on a node or else merge the same ones.
    require(kind.width * after % entry == 0)
    return Sharded(axis, kind.order, kind.width * after // entry)


@_rule("Tile")
def _tile(op: tf.Operation, kinds: Kinds) -> Kind:
    if isinstance(kinds[0], Replicated):
        kind = sharded_by(kinds[1])
        require(op.inputs[0].shape[kind.axis] == 1)
        return kind
    kind = _only(kinds)
    require(known_entries(op.inputs[1])[kind.axis] == 1)
    return kind


@_rule("BroadcastTo")
def _broadcast_to(op: tf.Operation, kinds: Kinds) -> Kind:
    result, source = sharded_by(kinds[1]), op.inputs[0]
    axis = result.axis - rank(op.outputs[0]) + rank(source)
    if isinstance(kinds[0], Replicated):
        require(axis < 0 or source.shape[axis] == 1)
    else:
        require(kinds[0] == replace(result, axis=axis))
    return result


@_rule(
    "Fill Empty StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessTruncatedNormalV2 "
    "StatelessRandomUniformIntV2 StatelessRandomUniformFullIntV2 StatelessRandomGammaV2 StatelessRandomGammaV3 "
    "StatelessRandomPoisson StatelessRandomBinomial StatelessParameterizedTruncatedNormal"
)
def _of_a_shape(op: tf.Operation, kinds: Kinds) -> Kind:
    result = sharded_by(kinds[0])
    for tensor, kind in zip(list(op.inputs)[1:], kinds[1:], strict=True):
        same_for_all = isinstance(kind, Replicated) and tensor.shape.is_fully_defined()
        require(same_for_all or (kind == result and rank(tensor) == rank(op.outputs[0])))
    return result


@_rule("Range")
def _range(op: tf.Operation, kinds: Kinds) -> Kind:
    limit = kinds[1]
    require(isinstance(limit, Sizes) and limit.order == IN_ORDER and op.outputs[0].dtype.is_integer)
    require(static(op.inputs[0]) == 0 and static(op.inputs[2]) == 1)
    return RowIndexes()


@_rule("Where")
def _where(op: tf.Operation, kinds: Kinds) -> Kind:
    require(_only(kinds) == Sharded())
    mask = op.inputs[0]
    while mask.op.type == "Identity" or (mask.op.type == "Reshape" and rank(mask) == 1):
        mask = mask.op.inputs[0]
    return RowIndexes(Order(selection=id(mask)))


@_rule("GatherV2 ResourceGather")
def _gather(op: tf.Operation, kinds: Kinds) -> Kind:
    table, indexes, index_rank = kinds[0], kinds[1], rank(op.inputs[1])
    shared = op.get_attr("batch_dims") + index_rank * (op.get_attr("batch_dims") < 0)
    [axis] = axes(op.inputs[2], rank(op.inputs[0])) if op.type == "GatherV2" else [shared]
    if isinstance(indexes, RowIndexes):
        require(table == Sharded() and (axis, shared, index_rank) == (0, 0, 1))
        return Sharded(0, indexes.order)
    if isinstance(table, Replicated):
        require(_sharded(indexes).axis >= shared)
        return replace(_sharded(indexes), axis=axis + _sharded(indexes).axis - shared)
    kind = _sharded(table)
    if kind.axis < shared:
        return _common(kinds[:2])
    require(isinstance(indexes, Replicated) and kind.axis != axis)
    return kind if kind.axis < axis else replace(kind, axis=kind.axis + index_rank - shared - 1)


@_rule("GatherNd ResourceGatherNd")
def _gather_nd(op: tf.Operation, kinds: Kinds) -> Kind:
    if isinstance(kinds[1], RowIndexes):
        require(kinds[0] == Sharded() and rank(op.inputs[1]) == 2)
        return Sharded(0, kinds[1].order)
    require(_only(kinds, 1).axis < rank(op.inputs[1]) - 1)
    return kinds[1]


@_rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _multiply_matrices(op: tf.Operation, kinds: Kinds) -> Kind:
    flips = map(op.get_attr, ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y"))
    left, right = (letters[::-1] if flip else letters for letters, flip in zip(("ij", "jk"), flips, strict=True))
    return _contract(op, kinds, f"...{left},...{right}->...ik")


@_rule("Einsum")
def _einsum(op: tf.Operation, kinds: Kinds) -> Kind:
    return _contract(op, kinds, op.get_attr("equation").decode())


def _contract(op: tf.Operation, kinds: Kinds, equation: str) -> Kind:
    def spelled(letters: str, tensor: tf.Tensor) -> str:
        """The axes of an ellipsis get digits, counted from the last, since they broadcast."""
        return letters.replace("...", string.digits[: rank(tensor) - len(letters) + 3][::-1])

    given, result = equation.split("->")
    operands = list(zip(map(spelled, given.split(","), op.inputs), op.inputs, kinds, strict=True))
    found = {
        (letters[_sharded(kind).axis], _sharded(kind).order)
        for letters, _, kind in operands
        if not isinstance(kind, Replicated)
    }
    require(len(found) == 1)
    [(letter, order)] = found
    for letters, tensor, kind in operands:
        if isinstance(kind, Sharded):
            require(letters.count(letter) == 1)
        elif letter in letters:
            require(letter.isdigit() and tensor.shape[letters.index(letter)] == 1)
    result = spelled(result, op.outputs[0])
    require(result.count(letter) <= 1)
    return Sharded(result.index(letter), order) if letter in result else _summed(op)


@_rule("TensorListFromTensor")
def _to_list(op: tf.Operation, kinds: Kinds) -> Kind:
    require(_sharded(kinds[0]).axis > 0)
    return kinds[0]


@_rule("TensorListReserve EmptyTensorList")
def _new_list(op: tf.Operation, kinds: Kinds) -> Kind:
    require(isinstance(kinds[1], Replicated))
    return _with(sharded_by(kinds[0]), 0)


@_rule("TensorListGetItem")
def _from_list(op: tf.Operation, kinds: Kinds) -> Kind:
    return _without(_only(kinds[:2]), [0])


@_rule("TensorListSetItem TensorListPushBack")
def _into_list(op: tf.Operation, kinds: Kinds) -> Kind:
    result = _with(_only(kinds[1:], len(kinds) - 2), 0)
    require(kinds[0] == result or isinstance(kinds[0], Replicated))
    return result


@_rule("TensorListStack")
def _stack_list(op: tf.Operation, kinds: Kinds) -> Kind:
    return _sharded(kinds[0])


@_rule("RaggedTensorToTensor")
def _pad_ragged(op: tf.Operation, kinds: Kinds) -> Kind:
    """Without a given length, each node would pad to its own longest row."""
    require(are_replicated([kinds[0], kinds[2]]) and all(kind is Opaque.COMPONENT for kind in (kinds[1], *kinds[3:])))
    require(op.outputs[0].shape[0] is None and op.outputs[0].shape[1:].is_fully_defined())
    return Sharded()


@_rule("SparseToDense SparseTensorDenseMatMul")
def _from_sparse(op: tf.Operation, kinds: Kinds) -> Kind:
    require(all(kind is Opaque.COMPONENT for kind in kinds[:3]) and isinstance(kinds[3], Replicated))
    require(op.type == "SparseToDense" or not op.get_attr("adjoint_a"))
    return Sharded()

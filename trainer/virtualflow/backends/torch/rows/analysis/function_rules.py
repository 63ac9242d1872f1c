"""The rules for public functions that are taken as one operation.

Their kernels differ between devices, or check their inputs' values, or the nodes have their own way to compute them.
"""

from virtualflow.backends.torch.rows.analysis.kinds import Kind, Partial, Rule, Use, aligned, reduced, require
from virtualflow.backends.torch.rows.division import Form, Site

FEW_ROWS = 16
"""Batch norm over fewer rows can ruin a model."""

_RECURRENT = "input", "hx", "params", "has_biases", "num_layers", "dropout", "train", "bidirectional", "batch_first"
_CELL = "input", "hx", "w_ih", "w_hh", "b_ih", "b_hh"

PARAMETERS = {
    **dict.fromkeys(["lstm", "gru", "rnn_tanh", "rnn_relu"], _RECURRENT),
    **dict.fromkeys(["lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"], _CELL),
    **dict.fromkeys(["var", "std"], ("input", "dim", "unbiased", "keepdim")),
    "one_hot": ("tensor", "num_classes"),
    "batch_norm": ("input", "weight", "bias", "running_mean", "running_var"),
}
"""The names of the positional arguments of the functions that are not written in Python."""


def _token_loss(use: Use) -> Kind:
    scores, target, weight = use["input"], use["target"], use["weight"]
    require(scores.has_rows and not scores.has_rows_in(min(1, scores.rank - 1)) and not (weight and weight.has_rows))
    require(use["size_average"] is None and use["reduce"] is None)
    rows = aligned(use.operands)
    if use["reduction"] != "mean" or target.dtype.is_floating_point:
        return reduced(use, rows, use["reduction"])
    count = hash((target.identity, weight and weight.identity, use["ignore_index"]))
    form = Form.TOKENS if rows.selection is None else Form.SELECTED
    return Partial(form, count, (Site(use.place, Form.TOKENS),), is_plain=weight is None)


def _ctc_loss(use: Use) -> Kind:
    scores, *others = use.operands
    require(scores.axis == 1 and len(others) == 3 and all(each.axis == 0 for each in others))
    return reduced(use, aligned(use.operands), use["reduction"])


def _batch_norm(use: Use) -> Kind:
    images = use["input"]
    require("training" in use.args and images.has_rows and images.axis != 1)
    rows = aligned(use.operands)
    stays_in_node = use.fewest_rows >= FEW_ROWS and not use["synchronized"] and rows.selection is None
    return rows if stays_in_node or not use["training"] else Partial(Form.NORMALIZED)


def _per_row(use: Use) -> Kind:
    """Running statistics are means over rows, which is how the nodes' buffers are combined anyway."""
    require(use["input"] and all(each.axis == 0 and each.rank > 1 for each in use.operands if each.has_rows))
    return aligned(use.operands)


def _embedding_bag(use: Use) -> Kind:
    require(use["input"] and use["input"].rank == 2 and not use["weight"].has_rows)
    require(not use["scale_grad_by_freq"] and use["max_norm"] is None)
    return _per_row(use)


def _one_hot(use: Use) -> Kind:
    require(use["num_classes"] not in (None, -1))  # Otherwise the largest label decides the width.
    return aligned(use.operands)


def _recurrent(use: Use) -> Kind:
    require(isinstance(use["params"], list))  # For a packed sequence the arguments are others.
    steps, states = use["input"], use["hx"] if isinstance(use["hx"], list) else [use["hx"]]
    require(steps.axis == (0 if use["batch_first"] else 1) and all(each.axis == 1 for each in states))
    return aligned(use.operands)


def _spread(use: Use) -> Kind:
    values, dims = use["input"], None if isinstance(use["dim"], bool) else use.args.get("axis", use["dim"])
    if not values.has_rows_in(dims):
        return aligned([values])
    require("axis" not in use.args and values.dtype.is_floating_point)
    return Partial(Form.SPREAD)


FUNCTIONS: dict[str, Rule] = {
    **{name: _recurrent if names is _RECURRENT else _per_row for name, names in PARAMETERS.items()},
    "cross_entropy": _token_loss,
    "nll_loss": _token_loss,
    "ctc_loss": _ctc_loss,
    "batch_norm": _batch_norm,
    "instance_norm": _per_row,
    "embedding_bag": _embedding_bag,
    "one_hot": _one_hot,
    "var": _spread,
    "std": _spread,
}

"""Giving every tensor of a trace its kind, for nodes that stay apart or for nodes that may meet."""

from collections import defaultdict
from typing import Any

from virtualflow.backends.torch.internals.tracing import tree_leaves, tree_map
from virtualflow.backends.torch.rows.analysis import index_rules  # noqa: F401 (It registers its rules.)
from virtualflow.backends.torch.rows.analysis.function_rules import FUNCTIONS
from virtualflow.backends.torch.rows.analysis.kinds import (
    Crossed,
    CrossesRows,
    Kind,
    Operand,
    Partial,
    RowNumbers,
    Rows,
    Shared,
    Use,
    require,
)
from virtualflow.backends.torch.rows.analysis.partial_rules import partial_kind
from virtualflow.backends.torch.rows.analysis.row_rules import (
    COPIES,
    LIKES,
    RESHAPES,
    RULES,
    TRANSPOSES,
    made_for_rows,
    pointwise,
)
from virtualflow.backends.torch.rows.analysis.trace import Call, Op, Ref, Sized, Trace
from virtualflow.backends.torch.rows.division import Form, Site

_MOVES_NUMBERS = {*COPIES, "unsqueeze", "view", "_unsafe_view", "expand", "t", "transpose", "permute"}
_SITE_CALLS = {
    Form.QUOTIENT: {"div", "divide", "true_divide", "__truediv__"},
    Form.FLOOR: {"clamp", "clamp_min", "clip"},
    Form.OFFSET: {"add", "__add__", "__radd__"},
    Form.EXTREME: {"max", "min", "amax", "amin", "any", "all"},
}
_SUMS = {*COPIES, *RESHAPES, *TRANSPOSES, "neg", "add", "sub", "sum", "mean", "copy", "cat", "stack", "expand", "slice"}
_SUMS |= {"select", "index", "index_put", "masked_fill", "where"}
_PRODUCTS = {"mul", "div", "mm", "bmm"}
_MET = Form.SUM, Form.MEAN, Form.TOKENS, Form.SELECTED, Form.EXTREME, Form.NORMALIZED, Form.SPREAD


class Propagation:
    """One pass over a trace. Afterwards it knows each tensor's kind, and the sites that each depends on."""

    def __init__(self, trace: Trace, rows: int, fewest_rows: int, all_rows: int, meets: bool) -> None:
        """`rows` are the trace's, `fewest_rows` the least that a node has, and `all_rows` the batch's."""
        self.trace = trace
        self.obstacle = ""
        """The first thing that needs the whole batch even if its result is not used."""
        self.sites: list[Site] = []
        """Where nodes would have to meet. Bit `n` of a storage's `needs` stands for the site with index `n`."""
        self.needs: dict[int, int] = defaultdict(int)
        self.feeding_back = 0
        """The sites from whose totals rows are computed."""
        self.writes: dict[int, tuple[Kind, Call]] = {}
        """What has last been written into each storage that the run did not make."""
        self.makers: dict[int, Call] = {}
        """The call that has made each storage whose values depend on rows."""
        self._rows, self._fewest_rows, self._all_rows, self._meets = rows, fewest_rows, all_rows, meets
        self._kinds: dict[int, Kind] = {}
        self._identities: dict[int, int] = {}
        self._aliases: dict[int, set[int]] = defaultdict(set)
        self._uniform: set[int] = set()
        backwards = (op for call in trace.calls for op in call.ops if "backward" in op.tags)
        self._is_linear = {ref.storage: True for op in backwards for ref in op.args["given"]}
        """For each storage that a custom backward pass computes from its gradients, whether it is linear in them."""
        for ref in trace.inputs:
            length = ref.shape[ref.axis or 0]
            fits = ref.axis is not None and ref.axis >= 0 and length % rows == 0
            self._set(ref, Rows(length, rows, length // rows) if fits else Crossed("a tensor of the batch"), ref.number)
        for call in trace.calls:
            self._follow(call)
        for comparison, (once, twice) in trace.comparisons.items():
            # Libraries take shortcuts for a single row, and the two traces show any other branch between them.
            least = max(fewest_rows, 1) if comparison.is_own else 2 * rows
            if once != twice and least <= rows + rows * once / (once - twice) <= all_rows:
                self._obstruct(f"the comparison of a length at {comparison.line}")

    def kind(self, ref: Ref) -> Kind:
        if ref.number in self._kinds:
            return self._kinds[ref.number]
        is_fixed = ref.storage in self.trace.outside and ref.axis is None and ref.storage not in self.writes
        if is_fixed or (ref.axis is None and self.writes.get(ref.storage, [None])[0] is Shared.FIXED):
            return Shared.FIXED
        return Crossed("a tensor that no PyTorch operation has made")

    def _follow(self, call: Call) -> None:
        operands = [self.kind(each) for each in call.args if isinstance(each, Ref)]
        has_selection = any(isinstance(kind, Rows) and kind.selection is not None for kind in operands)
        resized = self._resize(call)
        for op in call.ops:
            if op.tags & {"leak", "hook", "size", "bounds", "gradient", "backward"}:
                self._look(op, call)
            else:
                self._apply(op, call, has_selection, resized)
        for ref in call.outputs:
            if self._meets and not call.in_backward and isinstance(kind := self.kind(ref), Partial):
                self._meet(call, ref, kind)

    def _apply(self, op: Op, call: Call, has_selection: bool, resized: int) -> None:
        refs = [each for each in tree_leaves(op.args) if isinstance(each, Ref)]
        name = op.name.removesuffix("_") if not op.name.endswith("__") else op.name
        args = tree_map(lambda each: self._operand(each, bool(resized)), op.args)
        if name.startswith("new_") or (name in LIKES and not isinstance(args["self"].kind, Rows)):
            args, refs = {key: value for key, value in args.items() if key != "self"}, []  # Only its type is used.
        shapes, axes = [ref.shape for ref in op.outputs], [ref.axis for ref in op.outputs]
        use = Use(name, args, shapes, axes, call.place, self._rows, self._fewest_rows)
        crossed = Crossed(describe(call))
        try:
            kind = self._decide(use, op, has_selection, call)
            if isinstance(kind, Partial) and not self._meets:
                for site in kind.sites:
                    require(site.place != call.place or self._can_act(call, site.form))
        except CrossesRows:
            kind = crossed
        if "dynamic_output_shape" in op.tags and isinstance(kind, Crossed) and not call.is_shortcut:
            self._obstruct(kind.cause)  # Python could read its length.
        needs = resized
        for ref in refs:
            needs |= self.needs[ref.storage]
        if isinstance(kind, Rows | Partial):
            for ref in refs:
                self.feeding_back |= self.needs[ref.storage] if self.kind(ref) is Shared.TOTAL else 0
        identity = hash((name, str(tree_map(lambda each: getattr(each, "identity", each), args))))
        is_unique = "nondeterministic_seeded" in op.tags or "empty" in name
        for ref in op.written:
            self._write(ref, _fitted(kind, ref, crossed), call)
        for number, ref in enumerate([*op.outputs, *op.written]):
            self._set(ref, _fitted(kind, ref, crossed), ref.number if is_unique else hash((identity, number)))
            self.needs[ref.storage] |= needs
            if not isinstance(kind, Shared):
                self.makers.setdefault(ref.storage, call)
        self._follow_gradients(name, op)
        if name == "rand":
            self._uniform.add(self._identities[op.outputs[0].number])

    def _follow_gradients(self, name: str, op: Op) -> None:
        """Nodes may each run a backward pass on their part of a weight's gradient only if that pass is linear."""
        keys = [key for key, value in op.args.items() for ref in tree_leaves(value) if self._is_gradient(ref)]
        if keys and name not in LIKES and not name.startswith("new_"):
            is_linear = all(self._is_linear[ref.storage] for ref in tree_leaves(op.args) if self._is_gradient(ref))
            is_linear &= name in _SUMS or (name in _PRODUCTS and len(keys) == 1 and (name, *keys) != ("div", "other"))
            self._is_linear |= {ref.storage: is_linear for ref in (*op.outputs, *op.written)}

    def _is_gradient(self, value: Any) -> bool:
        return isinstance(value, Ref) and value.storage in self._is_linear

    def _decide(self, use: Use, op: Op, has_selection: bool, call: Call) -> Kind:
        kinds = [each.kind for each in use.operands]
        if use.name == "lt" and use["other"] == 0 and use["self"].identity in self._uniform and use.axes == [None]:
            return Shared.FIXED  # This is how models of transformers skip no layer, with a `layerdrop` of 0.
        for kind in kinds:
            if isinstance(kind, Crossed):
                return kind
        if all(isinstance(kind, Shared) for kind in kinds):
            if use.sizes:
                require(not has_selection and len(use.shapes) == 1)
                return made_for_rows(use)
            if "nondeterministic_seeded" in op.tags and not _draws_nothing(use):
                return Crossed(f"{describe(call)}, which draws random numbers that are not for single rows")
            return Shared.TOTAL if Shared.TOTAL in kinds else Shared.FIXED
        if any(isinstance(kind, Partial) for kind in kinds):
            require(not (use.sizes and has_selection))
            return partial_kind(use)
        if any(isinstance(kind, RowNumbers) for kind in kinds) and use.name not in ("index", "index_put"):
            require(use.name in _MOVES_NUMBERS)
            return RowNumbers()
        if "function" in op.tags:
            require(not use.sizes)
            return FUNCTIONS[use.name](use)
        if use.name in RULES:
            return RULES[use.name](use)
        require("pointwise" in op.tags)
        return pointwise(use)

    def _look(self, op: Op, call: Call) -> None:
        """Follows something that Python code learns of a tensor, and may branch on."""
        refs = [each for each in tree_leaves(op.args) if isinstance(each, Ref)]
        if "backward" in op.tags:
            is_shared = all(isinstance(self.kind(ref), Shared) for ref in op.args["given"])
            for ref in (each for each in op.args["made"] if isinstance(each, Ref)):
                kind = self.kind(ref)
                # A weight's gradient is a sum over rows, which the step's own exchange completes.
                is_linear = is_shared and isinstance(kind, Shared) and self._is_linear.get(ref.storage, True)
                is_gradient = kind == Partial(Form.SUM) or is_linear
                if not (is_gradient or isinstance(kind, Rows)):
                    self._obstruct(f"the custom function {op.name}")
            return
        for ref in refs:
            kind = self.kind(ref)
            if "size" in op.tags:
                is_selected = isinstance(kind, Rows) and kind.selection is not None
                is_seen = is_selected and (op.args["dim"] is None or op.args["dim"] % len(ref.shape) == ref.axis)
            elif "bounds" in op.tags:
                is_seen = isinstance(op.args["ends"].get(ref.axis), int)
            elif "gradient" in op.tags:
                is_seen = bool(self.needs[ref.storage]) or (isinstance(kind, Partial) and kind.form is not Form.SUM)
            else:
                # A hook on what is computed from weights alone would get only one node's part of the gradient.
                is_seen = "hook" in op.tags or kind is not Shared.FIXED or bool(self.needs[ref.storage])
            if is_seen and not call.is_shortcut:
                self._obstruct(kind.cause if isinstance(kind, Crossed) else describe(call))

    def _resize(self, call: Call) -> int:
        """Makes a site of arithmetic with a number that counts rows, and returns its bit, or else 0."""
        powers = tuple(each.power if isinstance(each, Sized) else 0 for each in call.args)
        if not self._meets or not any(powers) or None in powers or call.has_own_backward or call.in_backward:
            return 0
        if not all("pointwise" in op.tags or op.name in (*COPIES, "rsub") for op in call.ops):
            return 0
        self.sites.append(Site(call.place, Form.SIZED, powers))  # type: ignore[arg-type]
        return 1 << len(self.sites) - 1

    def _meet(self, call: Call, ref: Ref, part: Partial) -> None:
        """Makes a site of a call that returns a part of a reduction. After it the value is the whole batch's."""
        form = part.sites[0].form if part.sites else part.form
        is_fresh = ref.storage not in {each.storage for each in call.args if isinstance(each, Ref)}
        if len(call.outputs) > 1 or not is_fresh or form not in _MET or not self._can_act(call, form):
            self._kinds[ref.number] = Crossed(describe(call))
            return
        self.sites.append(Site(call.place, form))
        self.needs[ref.storage] |= (bit := 1 << len(self.sites) - 1)
        self.feeding_back |= bit if form in (Form.NORMALIZED, Form.SPREAD) else 0
        self._kinds[ref.number] = self.kind(call.args[0]) if form is Form.NORMALIZED else Shared.TOTAL

    def _can_act(self, call: Call, form: Form) -> bool:
        """Returns whether a node can do at this call what a site of this form needs."""
        first = self.kind(call.args[0]) if call.args and isinstance(call.args[0], Ref) else None
        if form is Form.SELECTED and not (isinstance(first, Rows) and first.selection is not None):
            return False
        if form is Form.QUOTIENT and len(call.args) != 2:
            return False
        return bool(call.place and first and not call.has_own_backward) and call.name in _SITE_CALLS.get(
            form, [call.name]
        )

    def _write(self, ref: Ref, kind: Kind, call: Call) -> None:
        """Tells the other views of a storage that it has been written."""
        if ref.storage in self.trace.outside:
            earlier = self.writes.get(ref.storage, (Shared.FIXED, call))[0]
            is_covered = isinstance(earlier, Shared) or (ref.number in self._kinds and self.kind(ref) == earlier)
            self.writes[ref.storage] = (kind if is_covered else earlier), call
        before = self.kind(ref)
        for number in self._aliases[ref.storage] - {ref.number}:
            self._identities[number] = hash((self._identities[number], call.place))
            if kind != before or isinstance(kind, Crossed):
                are_shared = isinstance(kind, Shared) and isinstance(self._kinds[number], Shared)
                cause = kind if isinstance(kind, Crossed) else Crossed(describe(call))
                self._kinds[number] = Shared.TOTAL if are_shared else cause

    def _set(self, ref: Ref, kind: Kind, identity: int) -> None:
        self._kinds[ref.number], self._identities[ref.number] = kind, identity
        self._aliases[ref.storage].add(ref.number)

    def _operand(self, value: Any, is_resized: bool) -> Any:
        if isinstance(value, Sized) and is_resized:
            return value.value
        if not isinstance(value, Ref):
            return value
        identity = self._identities.get(value.number, value.number)
        return Operand(self.kind(value), value.shape, value.axis, value.dtype, value.requires_grad, identity)

    def _obstruct(self, cause: str) -> None:
        self.obstacle = self.obstacle or cause


def describe(call: Call) -> str:
    """Names a call for the script's author."""
    name = {"__getitem__": "indexing", "__setitem__": "assignment"}.get(call.name, call.name.strip("_"))
    named = f"the {name}" if " " in name else f"the operation {name}"
    return f"{named} at {call.line}" if call.line else named


def _draws_nothing(use: Use) -> bool:
    return use["dropout_p"] == 0 or use["train"] is False or use["training"] is False


def _fitted(kind: Kind, ref: Ref, crossed: Crossed) -> Kind:
    """Returns the kind if the tensor's shapes in the two traces bear it out."""
    if isinstance(kind, Crossed) or kind == Partial(Form.NORMALIZED):
        return kind
    if not isinstance(kind, Rows | RowNumbers):
        return kind if ref.axis is None else crossed
    if ref.axis is None or ref.axis < 0:
        return crossed
    return kind if isinstance(kind, RowNumbers) or ref.shape[ref.axis] == kind.length else crossed

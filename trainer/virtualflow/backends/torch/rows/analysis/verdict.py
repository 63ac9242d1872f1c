"""Deciding how a function is divided: apart if that is right, else with meetings, and else not at all."""

from dataclasses import replace

import torch

from virtualflow.backends.torch.rows.analysis.kinds import Crossed, Partial, Shared
from virtualflow.backends.torch.rows.analysis.partial_rules import LINEAR
from virtualflow.backends.torch.rows.analysis.probe import Probe
from virtualflow.backends.torch.rows.analysis.propagation import Propagation, describe
from virtualflow.backends.torch.rows.analysis.trace import Differs, Ref, Trace, merge
from virtualflow.backends.torch.rows.division import ANY_TOKEN_MEAN, Division, Form, Site, Way
from virtualflow.backends.torch.step.nodes import refusal
from virtualflow.core.errors import FatalError


def analyse(probe: Probe, is_scaled: bool = False) -> Division:
    """Returns how the function must be divided. `is_scaled` says that a scaler guards its gradients from overflow."""
    batch = probe.batch
    times = 1 if batch.rows_of(probe.node) > 1 else 2  # An axis of one row would be taken for one that is broadcast.
    try:
        trace = _trace(probe, times)
    except (FatalError, MemoryError, torch.OutOfMemoryError):  # The division must not depend on free memory.
        raise
    except Differs as differs:
        call = differs.call
        return _whole(f"{describe(call)}, which depends on the number of rows" if call else "the function's result")
    except Exception as error:  # If the error is the script's own, it comes again on the whole batch.
        return _whole(f"an error on fewer rows ({refusal(repr(error), error)})")
    if not isinstance(trace.loss, Ref):
        return _whole("a result that is no tensor")
    shape = batch.rows_of(probe.node) * times, min(map(batch.rows_of, range(batch.virtual_nodes))), batch.rows
    apart = Propagation(trace, *shape, meets=False)
    _refuse_writes(apart)
    return _with_compiled(trace, _apart(apart, is_scaled) or _meeting(Propagation(trace, *shape, meets=True)))


def _trace(probe: Probe, times: int) -> Trace:
    first, second = probe.trace(times), probe.trace(2 * times)
    try:
        return merge(first, second)
    except Differs:
        return merge(probe.trace(times), second)  # The first run may have filled a cache.


def _whole(cause: str) -> Division:
    return Division(Way.WHOLE, cause=cause)


def _refuse_writes(flow: Propagation) -> None:
    for storage, (kind, call) in flow.writes.items():
        if storage not in flow.trace.buffers and kind is not Shared.FIXED:
            raise FatalError(
                f"{call.line}: The function writes values that depend on its rows into a tensor that is no buffer of "
                f"the state, with {describe(replace(call, line=''))}. Each worker would get other values there. "
                "Return them from the function, or make the tensor a buffer of a module in the state of vf.epochs."
            )


def _obstacle(flow: Propagation) -> str:
    """Returns what needs the whole batch, other than the function's results."""
    trace = flow.trace
    if flow.obstacle:
        return flow.obstacle
    if "module hooks" in trace.flags:
        return "a module's backward hook, which may do anything with the gradient"
    if "has numbers" in trace.flags:
        return "numbers in the batch that are not in a tensor"
    if "reads texts" in trace.flags:
        return "strings in the batch that the function reads"
    for kind, call in flow.writes.values():
        if not (isinstance(kind, Shared) or kind == Partial(Form.MEAN)):  # The nodes' buffers are averaged.
            return kind.cause if isinstance(kind, Crossed) else describe(call)
    return ""


def _apart(flow: Propagation, is_scaled: bool) -> Division | None:
    trace = flow.trace
    kind = flow.kind(trace.loss)
    kind = Partial(Form.MEAN) if kind is Shared.FIXED else kind
    if _obstacle(flow) or not isinstance(kind, Partial) or kind.form not in LINEAR:
        return None
    if not kind.sites:
        return Division(Way.APART, kind.form)
    # The gradients get their right size only after the exchange. Until then, that of a mean over tokens is no larger.
    if "custom backward" in trace.flags or (is_scaled and kind.form is not Form.TOKENS):
        return None
    token_losses = [call for call in trace.calls if call.name in ("cross_entropy", "nll_loss")]
    if kind.form is not Form.TOKENS or len(token_losses) > len(kind.sites):
        return Division(Way.APART, kind.form, kind.sites[-1].place, kind.sites)
    if kind.is_plain and "counts in graph" in trace.flags and not any(call.compiled for call in trace.calls):
        return Division(Way.APART, kind.form, ANY_TOKEN_MEAN, counts_in_graph=True)
    return Division(Way.APART, kind.form, ANY_TOKEN_MEAN, (Site(ANY_TOKEN_MEAN, Form.TOKENS),))


def _meeting(flow: Propagation) -> Division:
    trace, loss = flow.trace, flow.trace.loss
    kind = flow.kind(loss)
    if cause := _obstacle(flow) or (kind.cause if isinstance(kind, Crossed) else ""):
        return _whole(cause)
    if not isinstance(kind, Shared):
        return _whole("a loss that is not one number")
    needs = flow.needs[loss.storage]
    for storage, (_, call) in flow.writes.items():
        needs |= flow.needs[storage]
        if not trace.buffers.get(storage):
            return _whole(describe(call))
    # Batch norm updates its running statistics even if its output is not used.
    sites = [site for index, site in enumerate(flow.sites) if needs >> index & 1 or site.form is Form.NORMALIZED]
    # Nodes that take turns would see each other's settings, and each other's stored activations.
    if sites and ("sets attributes" in trace.flags or trace.kept & flow.makers.keys()):
        call = next(call for call in trace.calls if call.place == sites[0].place)
        return _whole(f"{describe(call)}, in a function that stores tensors or changes a module's attributes")
    return Division(Way.MEET, sites=tuple(sites), feeds_back=bool(needs & flow.feeding_back))


def _with_compiled(trace: Trace, division: Division) -> Division:
    lines = {call.place.partition("#")[0] for call in trace.calls if call.compiled}
    eager = any(site.place.partition("#")[0] in lines for site in division.sites)
    return replace(division, compiles=bool(lines), eager=eager)

"""The random numbers of a virtual node, and the kernels that it gets."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import virtualflow.torch as vf
from tests.trainer.torch.step.scripts import assert_like_plain, assert_same_on_any_worker, mlp, ordinary, train
from virtualflow.backends.torch.internals import compiler
from virtualflow.backends.torch.step.nodes import NodeContext
from virtualflow.core.errors import FatalError
from virtualflow.core.streams import Stream


def test_no_generator_depends_on_the_mapping_within_the_function_or_outside():
    def script():
        model = mlp(nn.Dropout())
        own = torch.Generator().manual_seed(3), np.random.default_rng(3), np.random.RandomState(3), random.Random(3)

        def draw():
            scalars = random.random(), np.random.rand(), np.random.rand(1)[0], *(each.random() for each in own[1:])
            return float(sum(scalars)) + torch.rand(()) + torch.rand((), generator=own[0])

        state, step = ordinary(model, lambda batch: (model(batch[0]) * draw()).square().mean())
        return state, lambda backward, batch: (step(backward, batch), draw())

    assert_same_on_any_worker(script)


def test_nodes_and_steps_draw_other_arrays_but_nodes_make_the_same_choices():
    own = torch.Generator()

    def draws(step, node):
        with NodeContext(Stream((0, step)), {"own": own}) as context:
            context.seed(node)
            arrays = torch.rand(1).item(), torch.rand(1, generator=own).item()
            return arrays, (random.random(), np.random.beta(1, 1), np.random.rand(1)[0])

    first, other_node, other_step = draws(0, 0), draws(0, 1), draws(1, 0)
    assert draws(0, 0) == first
    assert len({*first[0], *other_node[0], *other_step[0]}) == 6
    assert first[1] == other_node[1] and not {*first[1]} & {*other_step[1]}


def test_an_operation_with_no_deterministic_kernel_is_named():
    def script():
        model = mlp()

        def loss_of(batch):
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
            return model(batch[0]).mean()

        return ordinary(model, loss_of)

    with pytest.raises(FatalError, match=r"test_nodes.py:\d+: The operation put_ .*exact=False"):
        train(script)


def compiled(graphs, **options):
    """Returns a script with a compiled model. The inputs of each graph that is compiled go into `graphs`."""

    def script():
        torch.compiler.reset()
        model = mlp()
        fast = torch.compile(model, backend=lambda graph, inputs: graphs.append(inputs) or graph, **options)
        return ordinary(model, lambda batch: fast(batch[0]).square().mean())

    return script


def test_compiled_code_is_made_for_each_shape():
    graphs = []
    vf.init()
    compiler.fix_compilation()
    assert_like_plain(compiled(graphs), shares=[range(2, 4)])
    assert graphs and not any(isinstance(each, torch.SymInt) for inputs in graphs for each in inputs)


def test_compiled_code_never_falls_back_to_other_kernels():
    script = compiled([])
    script()
    compiler.fix_compilation()
    with torch._dynamo.config.patch(recompile_limit=1), pytest.raises(FatalError, match="limit of recompilations"):
        train(script)


def test_dynamic_shapes_are_refused():
    with pytest.raises(FatalError, match=r"dynamic=True.*exact=False"):
        train(compiled([], dynamic=True))


@pytest.mark.parametrize("mark", ["mark_dynamic", "maybe_mark_dynamic"])
def test_an_axis_that_is_marked_as_dynamic_is_refused(mark):
    def script():
        torch.compiler.reset()
        model = mlp()
        fast = torch.compile(model, backend="eager")

        def loss_of(batch):
            getattr(torch._dynamo, mark)(batch[0], 0)
            return fast(batch[0]).square().mean()

        return ordinary(model, loss_of)

    with pytest.raises(FatalError, match=r"mark_dynamic.*exact=False"):
        train(script, batch_size=19)

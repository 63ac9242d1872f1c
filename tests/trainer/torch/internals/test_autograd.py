"""What the back end assumes of autograd's and modules' private names."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from virtualflow.backends.torch.internals import autograd, modules


def test_marks_show_writes_but_not_an_overwrite():
    tensor = torch.ones(2)
    before = autograd.marks([tensor])
    autograd.overwrite([tensor], [torch.zeros(2)])
    assert autograd.marks([tensor]) == before and not tensor.any()
    tensor.add_(1)
    written = autograd.marks([tensor])
    tensor.data = torch.ones(2)
    assert before != written != autograd.marks([tensor])


def test_hooks_run_again_only_when_the_last_suspension_has_ended():
    leaf, calls = torch.ones((), requires_grad=True), []
    leaf.register_hook(calls.append)
    leaf.register_post_accumulate_grad_hook(calls.append)
    suspended = autograd.HooksSuspended([leaf])
    with suspended:
        with suspended:
            leaf.backward()
        leaf.backward()
    assert not calls
    leaf.backward()
    assert len(calls) == 2 and autograd.count_hooks(leaf) == 2


def test_a_compiled_graph_shows_its_leaves_and_a_reentrant_checkpoint_does_not():
    layer, x = nn.Linear(2, 1), torch.ones(2, requires_grad=True)
    graph = autograd.graph_of(torch.compile(layer, backend="aot_eager")(x))
    assert graph.is_complete and {*map(id, graph.leaves)} == {id(x), id(layer.weight), id(layer.bias)}
    assert not autograd.graph_of(checkpoint(layer, x, use_reentrant=True)).is_complete


def test_a_module_shows_its_buffers_attributes_and_hooks():
    module = nn.Module()
    module.size, module.child, module.total = 3, nn.ReLU(), nn.Buffer(torch.ones(1))
    module.register_forward_hook(print)
    assert modules.own_attributes(module) == {"size": 3}
    assert modules.buffers_of(module) == {"total": module.total}
    assert [hook for table in modules.hooks_of(module) for hook in table.values()] == [print]

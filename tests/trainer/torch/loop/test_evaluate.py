import pytest
import torch
from torch import nn

import virtualflow.torch as vf
from tests.trainer.torch.loop.one_process import DATA, X, Y, equal_everywhere
from virtualflow.core.errors import FatalError


def test_means_cover_all_rows_in_evaluation_mode_on_any_number_of_nodes():
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Dropout())

    def metrics_of(batch):
        errors = (model(batch[0]) - batch[1]).abs()
        return {"error": errors.mean(), "each": errors.mean(0)}

    results = [vf.evaluate(metrics_of, vf.DataLoader(DATA, batch_size=4, virtual_nodes=n)) for n in (1, 2, 3)]
    assert all(module.training for module in model.modules())
    assert len({each["error"] for each in results}) == 1
    model.eval()
    for name, expected in metrics_of((X, Y)).items():
        assert results[0][name] == pytest.approx(expected.detach().numpy(), abs=1e-6)


def test_a_newcomer_takes_up_an_evaluation_or_its_result():
    def script():
        loader = vf.DataLoader(DATA, batch_size=3, shuffle=True)
        return vf.evaluate(lambda batch: {"noisy": (batch[0] + torch.randn_like(batch[0])).mean()}, loader)

    assert len(equal_everywhere(script, [1]).places) == 4


def test_what_would_differ_between_workers_is_refused():
    loader, seen, norm = vf.DataLoader(DATA, batch_size=4), [], nn.BatchNorm1d(3)
    with pytest.raises(FatalError, match="changes seen"):
        vf.evaluate(lambda batch: seen.append(batch) or {}, loader)
    with pytest.raises(FatalError, match=r"changes norm\.(running_mean|num_batches)"):
        vf.evaluate(lambda batch: {"mean": norm.train()(batch[0]).mean()}, loader)
    with pytest.raises(FatalError, match="Return a dict of means"):
        vf.evaluate(lambda batch: batch[0].mean(), loader)
    with pytest.raises(FatalError, match=r"takes a vf\.DataLoader"):
        vf.evaluate(lambda batch: {}, torch.utils.data.DataLoader(DATA))

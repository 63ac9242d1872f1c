import traceback

import pytest
import torch

import virtualflow.torch as vf
from virtualflow.core.tracebacks import FILTERING_VARIABLE


def test_an_error_in_the_loss_shows_the_frames_that_plain_pytorch_would(monkeypatch):
    monkeypatch.delenv(FILTERING_VARIABLE)
    model, data = torch.nn.Linear(4, 2), torch.zeros(8, 5)

    def loss_of(batch):
        return model(batch).mean()

    def frames(run):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
            run()
        return [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)][2:]

    def train():
        loader = vf.DataLoader(data, batch_size=8, virtual_nodes=2)
        for _ in vf.epochs(1, model):
            for batch in loader:
                vf.backward(loss_of, batch)

    assert frames(train)[:-1] == frames(lambda: loss_of(data))  # The last frame, where it was raised, is ours.

"""What the steps of one `vf.epochs` call share."""

from collections.abc import Mapping

import torch

from virtualflow.backends.torch.step.side_effects import Pace, SideEffects, code_of


class Model:
    """The call's parameters and modules, with what a step has found out about them and the next can use again."""

    def __init__(self, parameters: Mapping[str, torch.Tensor], modules: Mapping[str, torch.nn.Module]) -> None:
        self.parameters = parameters
        """Every parameter of the state, frozen ones too, once each and in the same order on every worker."""
        self.modules = modules
        """Every module of the state, with all submodules, once each."""
        self._side_effects: dict[object, SideEffects] = {}

    def side_effects_of(self, function: object) -> SideEffects:
        if (code := code_of(function)) not in self._side_effects:
            self._side_effects[code] = SideEffects(self.parameters, self.modules, Pace())
        return self._side_effects[code]

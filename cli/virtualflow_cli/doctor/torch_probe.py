"""Examines PyTorch, the devices and their arithmetic, and writes the findings as JSON to the given file."""

import numpy as np
import torch

import virtualflow.torch as vf
from virtualflow.backends.torch import gpu_setup
from virtualflow.core import processor, runtime
from virtualflow.core.cuda import presence
from virtualflow_cli.doctor.shared_checks import Finding, exact_product, write_findings

OLDEST = (2, 11)


def version() -> Finding:
    if torch.__version__ < OLDEST:
        return "FAILED", "versions", f"PyTorch is {torch.__version__}. Install {OLDEST[0]}.{OLDEST[1]} or later."
    return "ok", "versions", "supported"


def devices() -> Finding:
    if torch.cuda.is_available():
        return "ok", "devices", runtime.current().executor.backend.devices.description
    if presence.seems_present():
        cause = gpu_setup.obstacle()
        return "FAILED", "devices", f"a GPU is present or named in the environment, but PyTorch cannot use it. {cause}"
    return "ok", "devices", f"{processor.cores()} CPU core(s); no GPU is visible"


def arithmetic(device: str) -> Finding:
    left, right, expected = exact_product()
    result = torch.relu(torch.tensor(left, device=device) @ torch.tensor(right, device=device))
    if np.array_equal(result.cpu().numpy(), expected):
        return "ok", f"arithmetic on {device}", "right"
    return "FAILED", f"arithmetic on {device}", "a matrix product is wrong"


def main() -> None:
    vf.init()
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    names = [f"cuda:{index}" for index in range(gpus)] or ["cpu"]
    write_findings([version(), devices(), *map(arithmetic, names)], gpus)


if __name__ == "__main__":
    main()

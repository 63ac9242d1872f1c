"""Examines PyTorch, the devices and their arithmetic, and writes the findings as JSON to the given file."""

import os
from pathlib import Path

import numpy as np
import torch

import virtualflow.torch as vf
from virtualflow.core import processor, runtime
from virtualflow_cli.doctor.shared_checks import Finding, exact_product, write_findings

OLDEST = (2, 11)


def version() -> Finding:
    if torch.__version__ < OLDEST:
        return "FAILED", "versions", f"PyTorch is {torch.__version__}. Install {OLDEST[0]}.{OLDEST[1]} or later."
    return "ok", "versions", "supported"


def devices() -> Finding:
    if torch.cuda.is_available():
        return "ok", "devices", runtime.current().executor.backend.devices.description
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    if named not in ("", "-1") and (named or any(Path("/dev").glob("nvidia[0-9]*"))):
        return "FAILED", "devices", f"a GPU is present or named in the environment, but {_obstacle()}"
    return "ok", "devices", f"{processor.cores()} CPU core(s); no GPU is visible"


def _obstacle() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # A build for CPUs raises the first.
        return f"PyTorch cannot use it. {error}"
    return "PyTorch finds none."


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

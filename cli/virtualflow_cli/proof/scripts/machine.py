"""Reports the devices and the numerics. It fails if a GPU is there that PyTorch cannot use."""

import os
import platform

import torch

import virtualflow.torch as vf
from virtualflow.backends.torch import devices, gpu_setup, numerics
from virtualflow.core import processor
from virtualflow.core.cuda import presence
from virtualflow_cli.proof.scripts.reporting import report


def main() -> None:
    gpu_setup.check(given=presence.seems_present())
    vf.init()
    count = devices.visible_gpus()
    first = torch.cuda.get_device_properties(0) if count else None
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    report(
        {
            "device": first.name if first else "the CPU",
            "gpus": listed.split(",")[:count],
            "gigabytes": first.total_memory / 1e9 if first else 0,
            "settings": {"Python": platform.python_version(), "cores": str(processor.cores()), **numerics.describe()},
        }
    )


if __name__ == "__main__":
    main()

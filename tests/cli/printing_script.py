"""The NumPy worker, which here prints a long line with each piece of work, as a script's own code might."""

import runpy
from pathlib import Path

from testbed.numpy_training import script

train = script.train


def train_and_print(runner, virtual_nodes, work, save, **files):
    def print_and_work():
        print(f"at step {runner.progress.step}".ljust(5000, "."))
        work()

    train(runner, virtual_nodes, print_and_work, save, **files)


script.train = train_and_print
runpy.run_path(str(Path(__file__).parents[1] / "jobs/numpy_script.py"), run_name="__main__")

"""Runs one process of Elastic Horovod on Gloo. It needs an environment with a TensorFlow that Horovod supports."""

import argparse
from pathlib import Path

from benchmarks.turns import log_step, take_slot


def launcher(python: str, *options: str) -> list[str]:
    """Returns the command that starts this program on the hosts that `options` name."""
    return [python, "-m", "horovod.runner.launch", "--gloo", "--network-interface=lo", *options, python, "-m", __name__]


def train(options: argparse.Namespace, slot: int) -> None:
    import horovod.tensorflow as hvd
    import tensorflow as tf

    from benchmarks import mirrored, workloads

    hvd.init()
    work = workloads.load(options.workload)
    model = work.model
    model.optimizer.build(model.trainable_weights)

    def step_in(accumulate: int = 1, xla: mirrored.Xla = False, **_: object) -> mirrored.Step:
        own, update = mirrored.gradients_of(work, accumulate, xla), mirrored.update_of(model, xla)

        def step(x: tf.Tensor, y: tf.Tensor) -> None:
            update([hvd.allreduce(gradient, op=hvd.Sum) for gradient in own(x, y)])

        return tf.function(step)

    if not options.log_steps:
        mirrored.take_turns(options.folder, slot, step_in, mirrored.shares(work, hvd.rank(), hvd.size()))
    step = step_in()

    @hvd.elastic.run
    def run(state: hvd.elastic.TensorFlowKerasState) -> None:
        if hvd.rank() == 0:
            (options.folder / f"formed.{hvd.size()}").write_text(str(int(model.optimizer.iterations)))
        shares = mirrored.shares(work, hvd.rank(), hvd.size())
        while True:
            step(*shares[int(model.optimizer.iterations) % len(shares)])
            log_step(options.folder, int(model.optimizer.iterations))
            state.commit()  # It commits after every step, so that a kill loses no more steps than with ours.

    run(hvd.elastic.TensorFlowKerasState(model, model.optimizer))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("workload")
    parser.add_argument("--log-steps", action="store_true")
    arguments = parser.parse_args()
    train(arguments, take_slot(arguments.folder, cores_each=1))

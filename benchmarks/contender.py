"""Runs one process of a contender that uses TensorFlow. `benchmarks.race` starts it."""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.shapes import SHAPES
from benchmarks.turns import Turns, log_step, log_usage, take_slot, with_the_others


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("workload", choices=SHAPES)
    parser.add_argument("--cores", type=int, default=0, help="cores for each process (default: all)")
    parser.add_argument("--virtual-nodes", type=int, help="train with vf.fit (default: stock TensorFlow)")
    parser.add_argument("--ports", type=int, nargs="+", help="the workers' ports under MultiWorkerMirroredStrategy")
    parser.add_argument("--steps", type=int, help="steps in a turn, if fewer than the workload's")
    parser.add_argument("--xla", action="store_true")
    parser.add_argument("--steps-per-execution", type=int, default=1)
    parser.add_argument("--compiled", action="store_true", help="vf.init(xla=True)")
    parser.add_argument("--inexact", action="store_true")
    parser.add_argument("--cpu-devices", type=int)
    parser.add_argument("--one-gpu", action="store_true")
    parser.add_argument("--cgroups", type=Path, nargs="+", default=[], help="cgroups that slow the last processes")
    parser.add_argument("--unheld", type=int, default=0, help="how many processes run outside those cgroups")
    parser.add_argument("--even", action="store_true", help="keep the even mapping")
    parser.add_argument("--no-record", action="store_true", help="keep no record of steps")
    parser.add_argument("--stages", type=int)
    parser.add_argument("--per-node", action="store_true", help="whole_batch_loss=False")
    parser.add_argument("--one-in-flight", action="store_true", help="no pipelining")
    parser.add_argument("--each-step", choices=["nothing", "is_chief"], help="what a callback calls after each step")
    parser.add_argument("--digest", action="store_true")
    parser.add_argument("--log-steps", action="store_true", help="take no turns, and note when each step ends")
    return parser.parse_args()


def note_copies(path: Path) -> None:
    """Makes this worker write the size in bytes of each state that it is sent to `path`."""
    from virtualflow.core import codec
    from virtualflow.core.call import Call
    from virtualflow.core.protocol.peer_messages import CallState

    def load(call: Call, state: CallState, load: Callable[..., CallState] = Call.load) -> CallState:
        path.write_text(str(sum(map(len, codec.to_frames(state.to_tree())))))
        return load(call, state)

    Call.load = load


def train(options: argparse.Namespace, slot: int) -> None:
    import keras
    import tensorflow as tf

    import virtualflow as vf  # Stock Keras needs this too, to find a GPU with TensorFlow 2.21.0.
    from benchmarks import mirrored, workloads
    from virtualflow.core import runtime

    if options.ports:
        cluster = {"worker": [f"127.0.0.1:{port}" for port in options.ports]}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": slot}})
        return mirrored.train(options, slot)
    if options.workload == "sleeping":  # A GPU's queue holds no thread of the host, but a sleeping stage does.
        tf.config.threading.set_inter_op_parallelism_threads(8)
    if options.cpu_devices:
        [cpu] = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * options.cpu_devices)
    if options.virtual_nodes:
        from virtualflow.backends.tensorflow.keras.tasks import training_task
        from virtualflow.backends.tensorflow.keras.tasks.fit_task import FitTask
        from virtualflow.core.executor import Executor
        from virtualflow.core.mapping.balancer import Balancer

        note_copies(options.folder / "copied")
        if options.no_record:
            training_task.Recording = lambda step, virtual_nodes: None
        if options.even:
            Balancer.review = lambda self: False
        if options.one_in_flight:
            Executor._side_by_side = lambda self, compute, nodes: map(compute, nodes)
        FitTask.prepare = with_the_others(FitTask.prepare, options.folder, slot)
        vf.init(exact=not options.inexact, xla=options.compiled or None)
    work = workloads.load(options.workload, jit_compile=options.xla, steps_per_execution=options.steps_per_execution)
    steps = options.steps or SHAPES[options.workload].steps
    model, x, y = work.model, work.x[: steps * work.batch_size], work.y[: steps * work.batch_size]
    turns = Turns(options.folder, slot, steps)
    saved = options.folder / "stock.weights.h5"

    def begin_turn(epoch: int, logs: object) -> None:
        if options.cgroups and slot >= options.unheld:  # The limit applies only now, so that start-up is quick.
            (options.cgroups[slot - options.unheld] / "cgroup.procs").write_text(str(os.getpid()))
        turns.begin()

    def end_turn(epoch: int, logs: object) -> None:
        turns.end()
        if options.digest:
            turns.result["digest"] = vf.digest(model)

    def end_step(batch: int, logs: object) -> None:
        log_usage(options.folder, int(model.optimizer.iterations))
        if (worker := options.virtual_nodes and runtime.current().worker) and not worker.machine.life.in_group:
            return  # It is catching up, with steps that the group made earlier.
        log_step(options.folder, int(model.optimizer.iterations))
        if (options.folder / "stop").exists():
            started = time.perf_counter()
            model.save_weights(saved)
            (options.folder / "stop").write_text(f"{int(model.optimizer.iterations)} {time.perf_counter() - started}")
            os._exit(0)

    # Turns are timed by the epoch, because a callback on each step would slow stock Keras.
    hooks = {"on_epoch_begin": begin_turn, "on_epoch_end": end_turn}
    if options.each_step:
        hooks["on_train_batch_end"] = lambda batch, logs: options.each_step == "is_chief" and vf.is_chief()
    callback = keras.callbacks.LambdaCallback(**({"on_train_batch_end": end_step} if options.log_steps else hooks))
    settings = {"batch_size": work.batch_size, "epochs": 10**6, "verbose": 0, "callbacks": [callback]}
    if options.virtual_nodes:
        if options.per_node or options.workload == "sleeping":  # Its Python functions would otherwise get all rows.
            settings["whole_batch_loss"] = False
        vf.fit(model, x, y, virtual_nodes=options.virtual_nodes, stages=options.stages, **settings)
    else:
        if saved.exists():
            model.optimizer.build(model.trainable_weights)
            model.load_weights(saved)
        # Given arrays, Keras stands idle for up to a second at each epoch's start, which short turns would exaggerate.
        batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(settings.pop("batch_size")).cache().repeat()
        model.fit(batches.prefetch(2), steps_per_epoch=steps, shuffle=False, **settings)


if __name__ == "__main__":
    arguments = parse()
    sys.modules["matplotlib"] = None  # Keras imports it if it can, which would make a restart look slower.
    # This comes before TensorFlow is imported, since that sizes its thread pools by the cores that it finds.
    own_slot = take_slot(arguments.folder, arguments.cores, arguments.unheld if arguments.cgroups else None)
    if arguments.one_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    train(arguments, own_slot)

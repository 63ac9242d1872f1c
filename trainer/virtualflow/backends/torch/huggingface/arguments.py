"""Refuses the training arguments that cannot work in an elastic job, each by its name."""

import transformers

from virtualflow.core.errors import FatalError

_SHARDED = (
    "every worker holds the whole model and optimizer. Remove it, and save memory with LoRA or more virtual nodes"
)
_REFUSED = {
    "deepspeed": _SHARDED,
    "fsdp": _SHARDED,
    "parallelism_config": _SHARDED,
    "auto_find_batch_size": "the batch would depend on a worker's memory. Use more virtual nodes instead",
    "push_to_hub": "every worker would upload. After training, call push_to_hub() under `if vf.is_chief():`",
    "save_on_each_node": "only the chief writes files. Remove it, and pass output_dir=vf.output_dir()",
    "enable_jit_checkpoint": "a worker that is told to leave hands its state over itself. Remove it",
}
_STEPPING_IN_BACKWARD = "lomo", "layerwise"
RESUMING = (
    "vf.Trainer cannot take resume_from_checkpoint, because a job resumes from its own checkpoints, unasked. To go on "
    "from the weights in a folder, load them with from_pretrained()."
)


def refuse_unsupported(args: transformers.TrainingArguments) -> None:
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            raise FatalError(f"vf.Trainer cannot take {name}, because {reason}.")
    if any(word in args.optim for word in _STEPPING_IN_BACKWARD):
        raise FatalError(
            f"vf.Trainer cannot take optim={args.optim.value!r}, which changes weights during the backward pass, "
            "before the workers' gradients are added. Use another optimizer."
        )
    if args.world_size > 1:
        raise FatalError(
            "vf.Trainer cannot run under torchrun or accelerate launch. Start the script with `virtualflow run`, which "
            "makes the workers."
        )

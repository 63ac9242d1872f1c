"""What checkpoints need from `vf.output_dir()`, so that a job's files and its weights go back to the same moment."""

from typing import Protocol

from virtualflow.core.codec import Tree


class OutputHooks(Protocol):
    """The calls that the checkpoint writer and a resuming worker make to `core.output.job_output.JobOutput`."""

    def listed(self) -> Tree:
        """Returns the entries that a checkpoint of this moment needs in order to set the files back later."""

    def store_for_checkpoint(self, is_leaving: bool) -> Tree:
        """Uploads the files, and returns entries that let the checkpoint carry those that may not be stored."""

    def stop(self) -> None:
        """Stops all uploads, because an audit has found results that differ and the files may be wrong."""

    def note_dispute(self) -> None:
        """Leaves a mark in the storage that says that the latest files may be wrong."""

    def rewind(self) -> None:
        """Sets the stored files back to the job's last rollback, unless a worker has done so already."""

    def resume(self, checkpoint: Tree) -> None:
        """Fetches all files that were written before this checkpoint."""

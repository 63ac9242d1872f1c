"""Keeping the record of steps. Every member has the latest, so that a new chief can write what a lost one had not."""

import logging
from collections.abc import Callable

from virtualflow.core.audit.spikes import SpikeDetector
from virtualflow.core.call import Call
from virtualflow.core.checkpoint.step_records import NEWEST_BLOCKS, StepFiles, StepNote, block_of
from virtualflow.core.checkpoint.store import Store
from virtualflow.core.host.clock import Clock
from virtualflow.core.task import StepRecord
from virtualflow_api.history import Spike
from virtualflow_api.messages import MAX_SPIKES, WorkerConfig

log = logging.getLogger(__name__)

WRITE_SECONDS = 30
FLUSH_SECONDS = 10
MOST_NOTES = 32
"""A block of steps keeps this many notes at most."""


class StepRecorder:
    """Collects step records, and writes them from a thread. A failed write is retried, and never holds training up."""

    def __init__(
        self,
        config: WorkerConfig,
        store: Store | None,
        numerics: Callable[[], dict[str, str]],
        clock: Clock,
    ) -> None:
        self.spikes: list[Spike] = []
        self._config, self._numerics, self._clock = config, numerics, clock
        self._files = StepFiles(store.folder) if store else None
        self._seconds = min(WRITE_SECONDS, store.storage.every_seconds if store else 0)
        self._blocks: dict[int, tuple[list[StepRecord], list[StepNote]]] = {}
        self._unwritten: set[int] = set()
        self._call: int | None = None
        self._detector = SpikeDetector()
        self._is_chief = self._is_wanted = self._is_writing = False
        self._last = clock.now()
        self._changed = clock.condition()
        if self._files:
            clock.start_thread("steps", self._work, background=True)

    def before_iteration(self, call: Call) -> None:
        if call.trained_model is not None and call.index != self._call:
            self._call, self._detector = call.index, SpikeDetector()
            if self._files and not call.iteration:
                self._add_note(call, call.progress.step + 1, with_variables=True)

    def after_iteration(self, call: Call, is_chief: bool) -> None:
        self._is_chief = is_chief
        for record in call.take_step_records():
            if spike := self._detector.see(record.step, record.loss, record.gradient_norm):
                self.spikes = [*self.spikes, spike][-MAX_SPIKES:]
            if self._files:
                number = block_of(record.step)
                if number not in self._blocks or self._blocks[number][1][-1].call != call.index:
                    self._add_note(call, record.step)
                self._blocks[number][0].append(record)
                self._unwritten.add(number)
        if is_chief and self._clock.now() - self._last >= self._seconds:
            self.write_soon()

    def after_call(self, call: Call, is_chief: bool) -> None:
        self._is_chief = is_chief
        if self._files and call.trained_model is not None:
            self._add_note(call, call.progress.step + 1, with_variables=True, ends_call=True)

    def write_soon(self) -> None:
        """Starts to write what is left, without waiting for that."""
        if self._unwritten:
            with self._changed:
                self._is_wanted, self._last = True, self._clock.now()
                self._changed.notify_all()

    def flush(self) -> None:
        """Writes what is left, and waits a while for that. Any thread may call this."""
        if self._is_chief:
            self.write_soon()
        with self._changed:
            self._changed.wait_for(lambda: not (self._is_wanted or self._is_writing), FLUSH_SECONDS)

    def _add_note(self, call: Call, step: int, with_variables: bool = False, ends_call: bool = False) -> None:
        task, number = call.task, block_of(step)
        if number not in self._blocks:
            room = NEWEST_BLOCKS if self._is_chief else 1
            kept = sorted(self._unwritten & self._blocks.keys())[-room:]
            self._blocks = {each: self._blocks[each] for each in kept} | {number: ([], [])}
        note = StepNote(
            step=step,
            call=call.index,
            fingerprint=call.fingerprint,
            numerics=self._numerics(),
            watched=list(task.watched),
            global_batch_size=self._config.global_batch_size,
            variables=task.variable_checksums() if with_variables else {},
            ends_call=ends_call,
        )
        self._blocks[number][1][MOST_NOTES - 1 :] = []
        self._blocks[number][1].append(note)
        self._unwritten.add(number)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_wanted)
                self._is_wanted, self._is_writing = False, True
            self._write()
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()

    def _write(self) -> None:
        assert self._files
        numbers, blocks = sorted(self._unwritten), self._blocks
        try:
            for number in numbers:
                self._unwritten.discard(number)
                if block := blocks.get(number):
                    records, notes = block
                    self._files.write(number, self._config.id, records[:], notes[:])
            self._files.prune()
        except Exception as error:
            self._unwritten.update(numbers)
            log.info(f"the record of steps could not be written, and is tried again: {error}")

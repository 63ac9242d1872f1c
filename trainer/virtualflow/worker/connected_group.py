"""A group of several workers, as one of them sees it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from virtualflow import codec
from virtualflow.engines.engine import Engine, EngineError
from virtualflow.engines.exchange import MAX_WORD, Exchange
from virtualflow.engines.nccl import NcclEngine
from virtualflow.engines.nccl_exchange import NcclExchange
from virtualflow.plan.balancer import Balancer
from virtualflow.plan.mapping import Mapping
from virtualflow.step.lanes import Lanes
from virtualflow.step.sums import Sums
from virtualflow.task import Interrupted, Total, Tree
from virtualflow.worker.link import OperatorLink
from virtualflow.worker.stopwatch import Stopwatch
from virtualflow_api.messages import Membership


class ConnectedGroup:
    def __init__(
        self, membership: Membership, worker: int, mapping: Mapping, engine: Engine, lanes: Lanes, link: OperatorLink
    ) -> None:
        self.size = len(membership.members)
        self.rank = membership.member_ids.index(worker)
        self.chief_rank = membership.member_ids.index(membership.chief or 0)
        self.superseded = False
        """Every member has been sent a newer membership. All of them learn this in the same exchange."""
        self.balancer = Balancer(mapping, self.rank, lanes.count, lanes.exact)
        self._number = membership.number
        self.engine = engine
        self._lanes = lanes
        self._link = link
        self._take(mapping)

    def check(self) -> None:
        self._link.start("waiting_seconds")
        self._exchange.check()
        self._link.start("busy_seconds")

    def rebalance(self) -> bool:
        """Called by every member after every tick. Returns whether the mapping has changed."""
        if moved := self.balancer.review():
            self._take(self.balancer.mapping)
        return moved

    def sum(self, compute: Callable[[int], Sums], words: Sequence[int] = ()) -> Total:
        with self.stopwatch.timing("compute"):
            partials = self._lanes.sums(compute, self.nodes, self._virtual_nodes)
            self._lanes.finish()
        with self._exchanging():
            return Total(*self._sum_with_control_words(partials, words))

    def gather(self, compute: Callable[[int], Tree]) -> list[Tree]:
        data = codec.to_bytes(self._lanes.map(compute, self.nodes))
        longest = max(self.poll(len(data)))
        with self._exchanging():
            shared = self._exchange.share(data, longest)
        return [result for member in shared for result in codec.from_bytes(bytearray(member))]

    def poll(self, number: int) -> list[int]:
        """Returns each member's number, which may have 47 bits."""
        nothing = [[tf.zeros([1])]] * self._exchange.block_count
        with self._exchanging():
            _, heard = self._sum_with_control_words(nothing, divmod(number, MAX_WORD))
        return [high * MAX_WORD + low for high, low in heard]

    def _take(self, mapping: Mapping) -> None:
        link = self._link
        self.stopwatch = Stopwatch()
        self.nodes = mapping.nodes(self.rank)
        self._virtual_nodes = mapping.virtual_nodes
        kind = NcclExchange if isinstance(self.engine, NcclEngine) else Exchange
        self._exchange = kind(self.engine, mapping, self.rank, lambda: link.start("waiting_seconds"), self._lanes.exact)

    @contextlib.contextmanager
    def _exchanging(self) -> Iterator[None]:
        self._link.start("waiting_seconds")
        try:
            with self.stopwatch.timing("exchange"):
                yield
        except EngineError as error:
            raise Interrupted(str(error)) from None
        self._link.start("busy_seconds")

    def _sum_with_control_words(self, partials: Sequence[Sums], words: Sequence[int]) -> tuple[Sums, list[list[int]]]:
        control = [int(self._link.membership.number > self._number), *self.balancer.posted]
        total, heard = self._exchange.sum(partials, [*control, *words])
        # It takes everyone's word, so that no member stops to wait for orders that a stopped operator never sent.
        self.superseded = all(member[0] for member in heard)
        self.balancer.hear([member[1 : len(control)] for member in heard])
        return total, [member[len(control) :] for member in heard]

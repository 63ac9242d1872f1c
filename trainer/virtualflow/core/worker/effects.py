"""Doing what the worker's lifecycle has decided."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from virtualflow.core.comm.connector import Connector
from virtualflow.core.group.catch_up_log import CatchUpLog
from virtualflow.core.group.posts import Posts
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.protocol import events
from virtualflow.core.worker.standby import Standby

log = logging.getLogger(__name__)

HANDOVER_TIMEOUT_SECONDS = 5


@dataclass
class Effects:
    """Carries out each effect at once, on whichever thread brought the event that caused it."""

    clock: Clock
    machine: StateMachine
    reporter: Reporter
    connector: Connector
    posts: Posts
    catch_up_log: CatchUpLog
    standby: Standby
    leave: Callable[[], NoReturn]

    def carry_out(self, effect: events.Effect) -> None:
        match effect:
            case events.ReportState(state, formed):
                self.reporter.update(state=state, **({"formed": formed} if formed else {}))
            case events.ReportBroken(number, cause):
                log.info(f"the group broke up, and waits for the operator: {cause}")
                self.reporter.update(broken=number)
            case events.ReportSaved(number):
                self.reporter.update(saved=number)
            case events.AskForHandover():
                log.info("handing over, after SIGTERM")
                self.reporter.update(leaving=True)
                self.clock.start_thread("handover", self._time_handover)
            case events.AbortExchanges(number):
                self.connector.abort(number)
            case events.DropState():
                self.posts.withdraw_all()
                self.catch_up_log.drop()
                self.standby.step_out()
            case events.EndProcess():
                self.clock.start_thread("exit", self.leave)

    def _time_handover(self) -> None:
        self.clock.sleep(HANDOVER_TIMEOUT_SECONDS)
        self.machine.handle(events.HandoverOverdue())

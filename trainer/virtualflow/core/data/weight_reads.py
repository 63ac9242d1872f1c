"""Noticing that a script reads weights between its calls, which it may use to choose the data of the next."""


class WeightReads:
    """The reads that a back end has reported."""

    def __init__(self) -> None:
        self._recent: set[bool] = set()
        """This holds, for each read since the last call ended, whether it was in a trace."""
        self._has_traced = False
        """Whether the script has traced a function that reads weights. That can run at any time, and unseen."""

    def note(self, is_traced: bool) -> None:
        self._recent.add(is_traced)

    def end_call(self) -> None:
        self._recent.clear()

    def may_affect_next_call(self) -> bool:
        """Ask before that call's step is traced, since its trace reads weights too."""
        self._has_traced |= True in self._recent
        return self._has_traced or bool(self._recent)

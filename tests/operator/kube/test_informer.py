import asyncio

from virtualflow_operator.kube import informer as module
from virtualflow_operator.kube.client import Rejected, Unavailable
from virtualflow_operator.kube.informer import Informer


def thing(uid, value, version):
    return {"metadata": {"uid": uid, "resourceVersion": str(version)}, "value": value}


def listing(version, *items):
    return [{"metadata": {"resourceVersion": str(version)}, "items": items}]


class ScriptedApi:
    """Answers each listing or watch with the next list, and raises what in it is an exception."""

    def __init__(self, *answers):
        self.answers, self.asked, self.done = list(answers), [], asyncio.Event()

    async def watch(self, path, resourceVersion=None):
        self.asked.append(resourceVersion)
        if not self.answers:
            self.done.set()
            await asyncio.Event().wait()
        for item in self.answers.pop(0):
            if isinstance(item, Exception):
                raise item
            yield item

    pages = watch


def test_it_carries_on_after_an_outage_and_lists_again_when_the_watch_has_expired(monkeypatch):
    monkeypatch.setattr(module, "RETRY_SECONDS", 0)
    api = ScriptedApi(
        [Rejected(404, b"")],
        listing(10, thing("a", 1, 5), thing("b", 1, 6)),
        [{"type": "MODIFIED", "object": thing("a", 2, 11)}, Unavailable()],
        [{"type": "MODIFIED", "object": thing("a", 2, 12)}, {"type": "BOOKMARK", "object": thing("", None, 15)}],
        [{"type": "DELETED", "object": thing("b", 1, 16)}, Rejected(410, b"")],
        listing(30, thing("c", 1, 20), thing("d", None, 21)),
    )
    seen, deleted, listed = [], [], []

    async def scenario():
        informer = Informer(
            api,
            "/things",
            lambda thing: thing["value"],
            lambda: seen.append(dict(informer.items)),
            deleted=deleted.append,
            listed=listed.append,
        )
        await api.done.wait()

    asyncio.run(scenario())
    assert api.asked == [None, None, "10", "11", "15", None, "30"]
    assert seen == [{}, {"a": 1, "b": 1}, {"a": 2, "b": 1}, {"a": 2}, {"c": 1}]
    assert (deleted, listed) == ([thing("b", 1, 16)], [10, 30])


def test_it_does_not_hammer_a_server_that_fails():
    api = ScriptedApi(listing(10), *[[Unavailable()]] * 100)

    async def scenario():
        Informer(api, "/things", lambda thing: thing)
        await asyncio.sleep(0.1)

    asyncio.run(scenario())
    assert api.asked == [None, "10"]

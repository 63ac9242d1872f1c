"""Orders of events and listings that a real API server cannot be made to produce on request."""

import asyncio

import pytest

from virtualflow_operator.kube import caches as module
from virtualflow_operator.kube.caches import Cache, Caches
from virtualflow_operator.kube.client import PODS, Rejected, Unavailable


def thing(uid, value, version, namespace="team"):
    return {"metadata": {"uid": uid, "resourceVersion": str(version), "namespace": namespace}, "value": value}


class CatchUpClient:
    """A cache whose every listing waits for the test to answer it."""

    def __init__(self, **options):
        self.listings, self.answers = 0, asyncio.Queue()
        self.changes, self.deleted, self.listed = [], [], []
        self.caches = Caches(self, lambda wanted: None)
        self.cache = Cache(
            self.caches,
            PODS,
            lambda thing: thing["value"],
            lambda: self.changes.append(dict(self.cache.items)),
            deleted=self.deleted.append,
            listed=self.listed.append,
            **options,
        )

    async def pages(self, path):
        self.listings += 1
        answer = await self.answers.get()
        self.answers.task_done()
        if isinstance(answer, Exception):
            raise answer
        yield answer

    async def request(self, method, path, body, limit):
        return {"items": self.first}

    async def list(self, version, *items):
        await self.answer({"metadata": {"resourceVersion": str(version)}, "items": items})

    async def answer(self, answer):
        self.answers.put_nowait(answer)
        await asyncio.wait_for(self.answers.join(), 10)

    def see(self, type, resource):
        self.caches.see(PODS, {"type": type, "object": resource})


def scenario(function):
    def test(monkeypatch):
        monkeypatch.setattr(module, "QUIET_SECONDS", 0.001)
        asyncio.run(function(monkeypatch))

    return test


@scenario
async def test_events_update_it_and_only_a_real_change_is_told(_):
    catch_up_client = CatchUpClient()
    await catch_up_client.list(10, thing("a", 1, 5), thing("b", 1, 6), thing("c", None, 7))
    catch_up_client.see("MODIFIED", thing("a", 2, 11))
    catch_up_client.see("MODIFIED", thing("a", 2, 12))
    catch_up_client.see("DELETED", thing("b", 1, 13))
    assert catch_up_client.changes == [{"a": 1, "b": 1}, {"a": 2, "b": 1}, {"a": 2}]
    assert (catch_up_client.deleted, catch_up_client.listed) == ([thing("b", 1, 13)], [10])


@scenario
async def test_a_listing_by_kopf_leads_to_one_of_ours_that_finds_what_was_deleted(_):
    catch_up_client = CatchUpClient()
    await catch_up_client.list(10, thing("a", 1, 5), thing("b", 1, 6), thing("c", 1, 7))
    catch_up_client.see(None, thing("a", 1, 5))
    catch_up_client.see(None, thing("c", 1, 7))
    await catch_up_client.list(20, thing("a", 1, 5), thing("c", 1, 7))
    await asyncio.sleep(0.05)
    assert (catch_up_client.cache.items, catch_up_client.listings) == ({"a": 1, "c": 1}, 2)


@pytest.mark.parametrize("now", [[], [thing("b", 1, 19)]], ids=["nothing", "only newer objects"])
def test_deletions_are_found_though_kopf_listed_nothing_and_sent_no_event(monkeypatch, now):
    assert module.CHECK_SECONDS < 60
    monkeypatch.setattr(module, "CHECK_SECONDS", 0.001)

    async def follow():
        catch_up_client = CatchUpClient()
        catch_up_client.first = [thing("a", 1, 5)]
        for version in (10, 11):
            await catch_up_client.list(version, *catch_up_client.first)
        await asyncio.sleep(0.05)
        assert catch_up_client.listings == 2  # As long as that object lasts, a look at it is enough.
        catch_up_client.first = now
        await catch_up_client.list(20, *now)
        assert catch_up_client.changes == [{"a": 1}, {"b": 1} if now else {}]

    asyncio.run(follow())


@scenario
async def test_the_newer_of_an_event_and_a_listing_wins_in_either_order(_):
    catch_up_client = CatchUpClient()
    await asyncio.sleep(0)
    catch_up_client.see("MODIFIED", thing("changed later", 2, 11))
    catch_up_client.see("ADDED", thing("added later", 1, 12))
    catch_up_client.see("DELETED", thing("deleted later", 1, 13))
    catch_up_client.see("ADDED", thing("deleted earlier", 1, 3))
    catch_up_client.see("MODIFIED", thing("changed earlier", 1, 4))
    assert catch_up_client.cache.items is None
    await catch_up_client.list(
        10, thing("changed later", 1, 5), thing("deleted later", 1, 6), thing("changed earlier", 2, 7)
    )
    catch_up_client.see("MODIFIED", thing("deleted earlier", 2, 8))
    assert catch_up_client.changes == [{"changed later": 2, "added later": 1, "changed earlier": 2}]


@scenario
async def test_it_follows_only_its_namespace_and_nothing_once_cancelled(_):
    catch_up_client = CatchUpClient(namespace="team")
    await catch_up_client.list(10)
    catch_up_client.see("ADDED", thing("a", 1, 11, namespace="other"))
    catch_up_client.see("ADDED", thing("b", 1, 12))
    catch_up_client.cache.task.cancel()
    await asyncio.wait([catch_up_client.cache.task])
    catch_up_client.see("ADDED", thing("c", 1, 13))
    assert catch_up_client.cache.items == {"b": 1}


@pytest.mark.parametrize(
    ("error", "optional", "items"),
    [
        (Unavailable(), True, None),
        (Rejected(403, b""), False, None),
        (Rejected(403, b""), True, {}),
        (Rejected(404, b""), False, {}),
    ],
)
def test_a_failed_listing_is_not_repeated_at_once_nor_taken_for_empty_without_cause(error, optional, items):
    async def fail():
        catch_up_client = CatchUpClient(optional=optional)
        await catch_up_client.answer(error)
        await asyncio.sleep(0.05)
        assert (catch_up_client.cache.items, catch_up_client.listings, catch_up_client.listed) == (items, 1, [])

    asyncio.run(fail())

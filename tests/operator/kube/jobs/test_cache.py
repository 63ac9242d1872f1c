import itertools

from tests.operator.kube.builders import container, job_resource, stored_pod
from virtualflow_operator.kube.jobs.cache import JobCache

CREATED = stored_pod(version=9)
RUNNING = stored_pod(version=10, podIP="1.2.3.4", containerStatuses=[container(running={})])


def test_the_newest_version_wins_in_any_order():
    for pods, versions in zip(itertools.permutations([CREATED, RUNNING]), [(9, 10), (10, 9)], strict=True):
        cache = JobCache()
        for pod, version in zip(pods, versions, strict=True):
            cache.see_pod(0, pod)
            cache.see_job(job_resource(version=version))
        assert (cache.pods[0].worker.address, cache.job["metadata"]["resourceVersion"]) == ("1.2.3.4", "10")


def test_a_late_answer_does_not_bring_a_deleted_pod_back():
    cache = JobCache()
    cache.forget_pod(0)
    cache.see_pod(0, CREATED)
    assert cache.pods == {}


def test_only_news_wakes_the_loop():
    cache, wakes = JobCache(), []
    cache.wake = lambda: wakes.append(len(cache.pods))
    for _ in range(2):
        cache.see_job(job_resource())
        cache.see_pod(0, CREATED)
    assert wakes == [0, 1]

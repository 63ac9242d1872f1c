import pytest

from virtualflow_operator.kube.pods.requests import pod_requests


def asking(limit=None, request=None, **fields):
    resources = {key: {"gpu": value} for key, value in (("limits", limit), ("requests", request)) if value}
    return {"resources": resources} | fields


@pytest.mark.parametrize(
    ("containers", "init_containers", "units"),
    [
        ([asking(), {}], [], None),
        ([asking(1), asking("2")], [], 3),
        ([asking("2", "500m")], [], 0.5),
        ([asking(1)], [asking(4), asking(2)], 4),
        ([asking(2)], [asking(1, restartPolicy="Always")], 3),
        ([asking(1)], [asking(1, restartPolicy="Always"), asking(4)], 5),
    ],
)
def test_a_pod_takes_what_the_scheduler_would_count(containers, init_containers, units):
    assert pod_requests({"containers": containers, "initContainers": init_containers}).get("gpu") == units

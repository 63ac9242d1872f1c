import base64
import json
import re
import shutil
import subprocess

import pytest
import yaml
from cryptography import x509
from prometheus_client import generate_latest

from tests.chart.test_chart import helm, operator, render
from tests.operator.kube.metrics.test_series import registry

pytestmark = pytest.mark.skipif(not all(map(shutil.which, ("helm", "promtool"))), reason="needs helm and promtool")


@pytest.fixture(scope="module")
def kinds():
    parts = [f"metrics.{part}.enabled=true" for part in ("serviceMonitor", "rules", "dashboard")]
    return render(*parts, "metrics.rules.labels.release=prometheus", "logFormat=json")


def promtool(folder, *words):
    done = subprocess.run(["promtool", *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_monitor_finds_the_operators_port(kinds):
    (monitor,), (service,), pod = kinds["ServiceMonitor"], kinds["Service"], operator(kinds)
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert monitor["spec"]["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
    assert {"name": "metrics", "containerPort": 9090} in pod["spec"]["containers"][0]["ports"]
    assert "--log-format=json" in pod["spec"]["containers"][0]["args"]
    assert kinds["PrometheusRule"][0]["metadata"]["labels"]["release"] == "prometheus"


def test_the_monitor_has_a_token_that_may_read_the_metrics_and_trusts_the_operators_certificate(kinds):
    [endpoint] = kinds["ServiceMonitor"][0]["spec"]["endpoints"]
    secrets = {secret["metadata"]["name"]: secret for secret in kinds["Secret"]}
    token, authority = secrets[endpoint["authorization"]["credentials"]["name"]], endpoint["tlsConfig"]["ca"]["secret"]
    account = token["metadata"]["annotations"]["kubernetes.io/service-account.name"]
    [binding] = [each for each in kinds["ClusterRoleBinding"] if each["subjects"][0]["name"] == account]
    [role] = [each for each in kinds["ClusterRole"] if each["metadata"]["name"] == binding["roleRef"]["name"]]
    assert role["rules"] == [{"nonResourceURLs": ["/metrics"], "verbs": ["get"]}] and endpoint["scheme"] == "https"

    assert {"secretName": authority["name"]} in [volume["secret"] for volume in operator(kinds)["spec"]["volumes"]]
    data = secrets[authority["name"]]["data"]
    ours, issuer = (
        x509.load_pem_x509_certificate(base64.b64decode(data[key])) for key in ("tls.crt", authority["key"])
    )
    ours.verify_directly_issued_by(issuer)
    names = ours.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert names.get_values_for_type(x509.DNSName) == [endpoint["tlsConfig"]["serverName"]]


def test_alerts_and_panels_are_valid_queries_of_metrics_that_exist(kinds, tmp_path):
    [group] = kinds["PrometheusRule"][0]["spec"]["groups"]
    dashboard = json.loads(kinds["ConfigMap"][0]["data"]["virtualflow.json"])
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    rules = [*group["rules"], *({"record": f"panel_{index}", "expr": query} for index, query in enumerate(queries))]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "all", "rules": rules}]}))
    promtool(tmp_path, "check", "rules", "rules.yaml")
    used, served = (
        set(re.findall(r"virtualflow_\w+", text)) for text in (str(rules), generate_latest(registry()).decode())
    )
    assert used <= served


def test_each_alert_fires_on_its_fault_and_not_before(kinds, tmp_path):
    job = '{namespace="a",name="b"}'
    series = {  # An hour of health, then the fault.
        "leader": "1x100",
        "reconcile_errors_total": "0x60 1+1x40",
        'jobs{namespace="a",phase="Failed"}': "1x110 2x30",
        f"job_steps{job}": "0+9x60 540x80",
        f"job_wrong_worker_step{job}": "_x120 7x20",
        f"job_workers{job}": "2x60 1x80",
        f"job_standbys{job}": "0x140",
        f"job_wanted_workers{job}": "2x140",
        f"job_checkpoint_age_seconds{job}": "100x60 1000x80",
        f"job_checkpoint_interval_seconds{job}": "300x140",
    }

    def firing(minute, count):
        samples = [{"labels": "{}", "value": count}] if count else []
        return {"expr": 'count(ALERTS{alertstate="firing"})', "eval_time": f"{minute}m", "exp_samples": samples}

    test = {
        "interval": "1m",
        "input_series": [{"series": f"virtualflow_{name}", "values": values} for name, values in series.items()],
        "promql_expr_test": [firing(59, 0), firing(95, 3), firing(130, 6)],
    }
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(kinds["PrometheusRule"][0]["spec"]))
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": [test]}))
    promtool(tmp_path, "test", "rules", "test.yaml")


def test_monitoring_without_metrics_is_refused():
    assert "Service" not in render("metrics.enabled=false")
    done = helm("template", "virtualflow", "--set=metrics.enabled=false,metrics.rules.enabled=true")
    assert "need metrics.enabled=true" in done.stderr

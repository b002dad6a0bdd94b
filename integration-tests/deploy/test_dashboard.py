"""A real Prometheus scrapes the server as the chart's ServiceMonitor asks, and answers the dashboard's queries."""

import json
import math
import time

import pytest
import yaml

from api_client import http_client
from deployment.cluster import render
from deployment.programs import ROOT, daemon
from serving import free_port, serve

pytestmark = pytest.mark.deploy

DASHBOARD = json.loads((ROOT / "deploy/grafana/benthic.json").read_text())
VARIABLES = {"$__rate_interval": "1m", "$job": "benthic", "$instance": ".*"}
MAX_ROUNDS = 120


def test_every_query_returns_data(model, tmp_path):
    values = {"serviceMonitor": {"enabled": True, "interval": "1s"}, "autoscaling": {"enabled": True}}
    objects = {found["kind"]: found for found in render(values=values)}
    monitor = objects["ServiceMonitor"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= objects["Service"]["metadata"]["labels"].items()
    [endpoint] = monitor["endpoints"]
    assert endpoint["port"] == objects["Service"]["spec"]["ports"][0]["name"]

    queries = {target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())}
    assert len(queries) > 20
    queries |= {metric["pods"]["metric"]["name"] for metric in objects["HorizontalPodAutoscaler"]["spec"]["metrics"]}
    lists = [variable["query"] for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"]
    queries |= {query.removeprefix("label_values(").rpartition(",")[0] for query in lists}

    # The server has an API key, to show that a scrape needs none.
    with serve(model, "--speculate", 3, env={"API_KEY": "key"}) as server, http_client(server) as http:
        job = {"job_name": "benthic", "metrics_path": endpoint["path"], "scrape_interval": endpoint["interval"]}
        job["static_configs"] = [{"targets": [f"127.0.0.1:{server.port}"]}]
        (tmp_path / "config.yaml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
        port = free_port()
        flags = f"--config.file={tmp_path}/config.yaml", f"--web.listen-address=127.0.0.1:{port}"
        with daemon("prometheus", *flags, port=port) as prometheus, http_client(prometheus) as database:
            prometheus.wait_until(lambda: database.get("/-/ready").is_success, "Prometheus was ready")
            for _ in range(MAX_ROUNDS):
                request = {"prompt": "again " * 20, "max_tokens": 8, "ignore_eos": True}
                http.post("/v1/completions", json=request, headers={"Authorization": "Bearer key"}).raise_for_status()
                if not (queries := {query for query in queries if not has_data(database, query)}):
                    break
                time.sleep(0.5)
    assert queries == set()


def has_data(database, query):
    for name, value in VARIABLES.items():
        query = query.replace(name, value)
    series = database.get("/api/v1/query", params={"query": query}).raise_for_status().json()["data"]["result"]
    return bool(series) and all(math.isfinite(float(found["value"][1])) for found in series)

"""Installs the Helm chart on a real Kubernetes API server, and runs the pods that it creates."""

import contextlib
import json
import re

import httpx
import pytest

from api_client import http_client
from certificates import write_certificate
from deployment.cluster import CHART, control_plane, render
from deployment.containers import process_one
from deployment.images import from_checkout
from deployment.kubelet import passes, run_pod
from deployment.network import network
from deployment.programs import run
from fake_hub import write_cache
from serving import stream

pytestmark = pytest.mark.deploy

PROBES = ("startupProbe", "readinessProbe", "livenessProbe")
OFFLINE_POD = {
    "model": {"id": "acme/tiny", "servedName": "tiny: the 'model'"},
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "cache": {"existingClaim": "models", "readOnly": True},
    "resources": {"requests": {"cpu": "1", "memory": "2Gi"}, "limits": {"cpu": "1", "memory": "2Gi"}},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def start(cluster, files, tmp_path):
    """Returns a context manager that runs each pod on its own host, with the model in a read-only claim of root's."""
    write_cache(tmp_path / "models/hub", "acme/tiny", files)
    claims = {name: tmp_path / name for name in ("models", "prefixes")}
    claims["prefixes"].mkdir()
    claims["prefixes"].chmod(0o777)
    image = from_checkout("cpu", tmp_path / "image")

    @contextlib.contextmanager
    def start(pods):
        secrets = cluster.list(pods[0]["metadata"]["namespace"], "secrets")
        with network(len(pods)) as lan, contextlib.ExitStack() as stack:
            placed = list(zip(pods, lan.hosts, strict=True))
            names = {dns_name(pod): host.address for pod, host in placed if "subdomain" in pod["spec"]}
            options = {"claims": claims, "secrets": secrets, "names": names}
            servers = [stack.enter_context(run_pod(pod, image, host, tmp_path, **options)) for pod, host in placed]
            for server, pod in zip(servers, pods, strict=True):
                server.wait_until(lambda s=server, p=pod: passes(s, p, "startupProbe"), "the pod had started")
                assert all(passes(server, pod, probe) for probe in PROBES)
            yield servers

    return start


def dns_name(pod):
    return "{hostname}.{subdomain}.{namespace}.svc.cluster.local".format(**pod["spec"], **pod["metadata"])


def selected(cluster, namespace, selector):
    """Returns the names of the pods that a label selector matches."""
    return [pod["metadata"]["name"] for pod in cluster.list(namespace, "pods", selector=selector)]


@pytest.mark.parametrize(
    ("example", "pods"), [(None, 1), ("cpu", 1), ("gpu", 1), ("deepseek-v3-two-nodes", 2)], ids=lambda value: value
)
def test_each_example_is_admitted_as_restricted(cluster, example, pods):
    arguments = [f"--values={CHART}/examples/{example}.yaml"] if example else []
    run("helm", "lint", "--strict", CHART, *arguments)
    namespace = cluster.namespace()
    assert cluster.install(namespace, *arguments) == ""
    for pod in cluster.pods(namespace, pods):
        [main] = pod["spec"]["containers"]
        [drain] = re.findall(r"--graceful-termination-timeout=(\d+)", " ".join(main["args"]))
        _, delay = main["lifecycle"]["preStop"]["exec"]["command"]
        assert pod["spec"]["terminationGracePeriodSeconds"] > int(delay) + int(drain)
    [budget] = cluster.list(namespace, "poddisruptionbudgets", "/apis/policy/v1")
    assert len(selected(cluster, namespace, budget["spec"]["selector"]["matchLabels"])) == pods


def test_the_restricted_standard_warns_of_a_pod_that_runs_as_root(cluster):
    warnings = cluster.install(cluster.namespace(), values={"podSecurityContext": {"runAsUser": 0}})
    assert "would violate PodSecurity" in warnings


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"replica": 2}, "replica"),
        ({"multiHost": {"nodes": 2}, "autoscaling": {"enabled": True}}, "does not work with multiHost"),
        ({"replicas": 2, "cache": {"size": "1Gi"}}, "set cache.accessMode to ReadWriteMany"),
        (
            {"replicas": 2, "prefixCache": {"enabled": True, "size": "1Gi"}},
            "set prefixCache.accessMode to ReadWriteMany",
        ),
        ({"prefixCache": {"enabled": True, "maxSize": "500m"}}, "maxSize"),
    ],
)
def test_values_that_cannot_work_are_refused(values, message):
    with pytest.raises(AssertionError, match=message):
        render(values=values)


@pytest.mark.parametrize(
    ("prefix_cache", "nodes", "claim"),
    [
        ({}, 1, None),
        ({"existingClaim": "ours", "size": "12Gi"}, 1, "ours"),
        ({"size": "12Gi"}, 1, "test-benthic-prefix-cache"),
        ({"size": "12Gi"}, 2, "prefix-cache-test-benthic-0-0"),
    ],
)
def test_the_prefix_cache_has_a_volume_of_its_own(cluster, prefix_cache, nodes, claim):
    namespace = cluster.namespace()
    values = {"prefixCache": {"enabled": True} | prefix_cache, "cache": {"size": "1Gi"}, "multiHost": {"nodes": nodes}}
    assert cluster.install(namespace, values=values) == ""
    spec = cluster.pods(namespace, nodes)[0]["spec"]
    [volume] = [volume for volume in spec["volumes"] if volume["name"] == "prefix-cache"]
    assert volume.get("persistentVolumeClaim", {}).get("claimName") == claim
    claims = cluster.list(namespace, "persistentvolumeclaims")
    sizes = {found["metadata"]["name"]: found["spec"]["resources"]["requests"]["storage"] for found in claims}
    assert sizes.get(claim) == (None if claim in (None, "ours") else "12Gi")
    assert "1Gi" in sizes.values()


def test_the_prefix_cache_is_off_by_default_even_with_a_size():
    assert "prefix-cache" not in json.dumps(render(values={"prefixCache": {"size": "12Gi"}}))


def test_a_new_pod_finds_the_prefix_cache_of_the_one_before_it(cluster, start):
    namespace = cluster.namespace()
    cluster.install(namespace, values=OFFLINE_POD | {"prefixCache": {"enabled": True, "existingClaim": "prefixes"}})
    [pod] = cluster.pods(namespace, 1)
    for expected in (0, 64):
        pod["metadata"]["name"] = f"pod-{expected}"
        with start([pod]) as [server], http_client(server) as http:
            usage = http.post("/v1/completions", json={"prompt": [7] * 70, "max_tokens": 1}).json()["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == expected
            process_one(server).terminate()
            assert server.wait() == 0


def test_the_longest_release_name_leaves_room_for_a_statefulsets_hash():
    objects = render(release="a." + "b" * 51, values={"multiHost": {"nodes": 2}, "replicas": 11})
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{0,51}", found["metadata"]["name"]) for found in objects)


def test_the_pod_serves_as_an_unknown_user_within_its_limits_and_drains(cluster, start):
    namespace = cluster.namespace()
    secret = {"metadata": {"name": "keys"}, "stringData": {"key": "hunter2\n", "token": "hf_secret"}}
    cluster.api.post(f"/api/v1/namespaces/{namespace}/secrets", json=secret).raise_for_status()
    cluster.install(namespace, values=OFFLINE_POD | {name: {"secretName": "keys"} for name in ("apiKey", "hubToken")})
    [pod] = cluster.pods(namespace, 1)

    with start([pod]) as [server], http_client(server) as http:
        assert {child.uids().effective for child in server.children()} == {65532}
        assert process_one(server).environ()["HF_TOKEN"] == "hf_secret"
        assert "on 1 threads" in server.wait_for_log(" threads with ")
        cache_line = server.wait_for_log("The cache holds")
        assert float(re.search(r"The cache holds \d+ tokens in up to ([\d.]+) GB", cache_line)[1]) < 2
        assert http.get("/v1/models").json()["data"][0]["id"] == "tiny: the 'model'"

        request = {"inputs": "x", "parameters": {"grammar": {"type": "regex", "value": "[0-9]{3}"}}}
        assert http.post("/generate", json=request).status_code == 401
        http.headers["Authorization"] = "Bearer hunter2"
        assert re.fullmatch("[0-9]{3}", http.post("/generate", json=request).json()["generated_text"])

        with stream(server, 300, headers=http.headers) as events:
            server.shard().suspend()
            process_one(server).terminate()
            server.wait_until(lambda: not passes(server, pod, "readinessProbe"), "readiness failed")
            server.shard().resume()
            assert json.loads(list(events)[-2])["usage"]["completion_tokens"] == 300
        assert server.wait() == 0


def test_the_pods_of_a_replica_find_each_other_and_admit_nobody_else(cluster, start):
    namespace = cluster.namespace()
    cluster.install(namespace, values=OFFLINE_POD | {"multiHost": {"nodes": 2}, "replicas": 2})
    pods = cluster.pods(namespace, 4)

    services = {service["metadata"]["name"]: service["spec"] for service in cluster.list(namespace, "services")}
    assert selected(cluster, namespace, services["test-benthic"]["selector"]) == [
        "test-benthic-0-0",
        "test-benthic-1-0",
    ]
    assert services[pods[0]["spec"]["subdomain"]]["publishNotReadyAddresses"]
    for replica, policy in enumerate(cluster.list(namespace, "networkpolicies", "/apis/networking.k8s.io/v1")):
        any_port, anyone = policy["spec"]["ingress"]
        for selector in (policy["spec"]["podSelector"], *(peer["podSelector"] for peer in any_port["from"])):
            assert selected(cluster, namespace, selector["matchLabels"]) == [
                f"test-benthic-{replica}-{n}" for n in "01"
            ]
        assert anyone == {"ports": [{"port": "http", "protocol": "TCP"}]}
    assert replica == 1

    with start(pods[2:]) as servers:
        with stream(servers[0], 5) as events:
            assert json.loads(list(events)[-2])["usage"]["completion_tokens"] == 5
        for server in servers:
            process_one(server).terminate()
        assert [server.wait() for server in servers] == [0, 0]


def test_a_replica_serves_https_to_each_of_several_keys_and_an_upgrade_keeps_its_secret(cluster, start, tmp_path):
    namespace, (certificate, key) = cluster.namespace(), write_certificate(tmp_path)
    contents = {"keys": "one\ntwo\n", "tls.crt": certificate.read_text(), "tls.key": key.read_text()}
    secret = {"metadata": {"name": "ours"}, "stringData": contents}
    cluster.api.post(f"/api/v1/namespaces/{namespace}/secrets", json=secret).raise_for_status()
    values = (
        OFFLINE_POD | {"multiHost": {"nodes": 2}} | {name: {"secretName": "ours"} for name in ("apiKeyFile", "tls")}
    )

    def hosts_secret():
        cluster.install(namespace, values=values)
        return cluster.api.get(f"/api/v1/namespaces/{namespace}/secrets/test-benthic-nodes").json()["data"]

    assert hosts_secret() == hosts_secret()
    with start(cluster.pods(namespace, 2)) as [leader, _], httpx.Client(verify=False, trust_env=False) as http:
        url, request = f"https://{leader.address}:{leader.port}/tokenize", {"inputs": "x"}
        replies = [http.post(url, json=request, headers={"x-api-key": key}) for key in ("one", "two", "three")]
        assert [reply.status_code for reply in replies] == [200, 200, 401]

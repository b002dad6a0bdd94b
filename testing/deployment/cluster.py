"""A real Kubernetes control plane on loopback. Its controllers create pods, and no node runs them."""

import contextlib
import secrets
import ssl
import subprocess

import httpx
import yaml

from certificates import write_certificate
from deployment.programs import ROOT, daemon, program, run
from serving import TIMEOUT, free_port

CHART = ROOT / "deploy/helm/benthic"
_CONTROLLERS = "deployment,replicaset,statefulset,serviceaccount,disruption"
# This reduced ServiceMonitor CRD stands in for the Prometheus Operator's. It has the fields that the chart uses.
_SERVICE_MONITOR = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  names: {kind: ServiceMonitor, plural: servicemonitors}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [selector, endpoints]
              properties:
                selector:
                  type: object
                  properties:
                    matchLabels: {type: object, additionalProperties: {type: string}}
                endpoints:
                  type: array
                  items:
                    type: object
                    properties: {port: {type: string}, path: {type: string}, interval: {type: string}}
"""


def render(*arguments, release="test", values=None):
    """Returns the Kubernetes objects that `helm template` makes from the chart."""
    text = run("helm", "template", release, CHART, *arguments, "--values=-", input=yaml.safe_dump(values or {}))
    return [document for document in yaml.safe_load_all(text) if document]


@contextlib.contextmanager
def control_plane(folder):
    """Starts etcd, the API server and the controller manager, and yields a `Cluster`."""
    etcd_port = free_port()
    etcd_peer_port = free_port()
    port = free_port()
    token = secrets.token_hex()
    certificate, key = write_certificate(folder)
    tokens = folder / "tokens"
    config = folder / "kubeconfig"
    tokens.write_text(f"{token},admin,admin,system:masters\n")
    url = f"https://127.0.0.1:{port}"
    etcd_url = f"http://127.0.0.1:{etcd_port}"
    peer_url = f"http://127.0.0.1:{etcd_peer_port}"
    settings = {
        "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": str(certificate)}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    config.write_text(yaml.safe_dump(settings))
    config.chmod(0o600)
    etcd = [
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
    ]
    apiserver = [
        f"--etcd-servers={etcd_url}",
        f"--secure-port={port}",
        f"--token-auth-file={tokens}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--tls-cert-file={certificate}",
        f"--tls-private-key-file={key}",
        "--authorization-mode=RBAC",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        f"--service-account-issuer={url}",
        "--service-cluster-ip-range=198.51.100.0/24",
    ]
    manager = [f"--kubeconfig={config}", "--secure-port=0", "--leader-elect=false", f"--controllers={_CONTROLLERS}"]
    options = {"headers": {"Authorization": f"Bearer {token}"}, "timeout": TIMEOUT, "trust_env": False}
    with (
        daemon("etcd", *etcd, port=etcd_port),
        daemon("kube-apiserver", *apiserver, port=port) as server,
        httpx.Client(base_url=url, verify=ssl.create_default_context(cafile=certificate), **options) as api,
    ):
        server.wait_until(lambda: api.get("/readyz").is_success, "the API server was ready")
        definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        api.post(definitions, json=yaml.safe_load(_SERVICE_MONITOR)).raise_for_status()
        monitors = "/apis/monitoring.coreos.com/v1/servicemonitors"
        server.wait_until(lambda: api.get(monitors).is_success, "ServiceMonitors were known")
        with daemon("kube-controller-manager", *manager) as controllers:
            yield Cluster(api, config, controllers)
        # On SIGTERM, the API server would wait for its watch connections to close.
        server.process.kill()


class Cluster:
    """A client of the running control plane, for installing the chart and reading what it creates."""

    def __init__(self, api, config, controllers):
        self.api = api
        self._config = config
        self._controllers = controllers

    def namespace(self):
        """Creates a namespace that enforces the `restricted` Pod Security Standard, and returns its name."""
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        created = self.api.post("/api/v1/namespaces", json={"metadata": {"generateName": "test-", "labels": labels}})
        return created.raise_for_status().json()["metadata"]["name"]

    def install(self, namespace, *arguments, values=None):
        """Installs or upgrades the chart. Returns Helm's stderr, which has the API server's warnings."""
        command = [program("helm"), "upgrade", "--install", "test", CHART, f"--namespace={namespace}", *arguments]
        done = subprocess.run(
            [*command, "--values=-", f"--kubeconfig={self._config}"],
            input=yaml.safe_dump(values or {}),
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        assert done.returncode == 0, done.stderr
        return done.stderr

    def list(self, namespace, kind, group="/api/v1", selector=None):
        query = {"labelSelector": ",".join(f"{name}={value}" for name, value in (selector or {}).items())}
        return self.api.get(f"{group}/namespaces/{namespace}/{kind}", params=query).raise_for_status().json()["items"]

    def pods(self, namespace, count):
        self._controllers.wait_until(lambda: len(self.list(namespace, "pods")) == count, f"{count} pods were admitted")
        return self.list(namespace, "pods")

"""A minimal kubelet for the chart's pods. It takes every setting from the Pod that the API server admitted."""

import base64
import contextlib
import re

import httpx

from deployment.containers import container

_UNITS = {"Mi": 1 << 20, "Gi": 1 << 30}


@contextlib.contextmanager
def run_pod(pod, image, host, folder, *, claims, secrets, names):
    """Runs a Pod's container. `claims` maps PersistentVolumeClaims to folders, and `names` DNS names to addresses."""
    metadata = pod["metadata"]
    spec = pod["spec"]
    [main] = spec["containers"]
    assert main["securityContext"]["readOnlyRootFilesystem"]
    folder = folder / metadata["name"]

    volumes = {volume["name"]: volume for volume in spec["volumes"]}
    mounts = {}
    for mount in main["volumeMounts"]:
        if claim := volumes[mount["name"]].get("persistentVolumeClaim"):
            source = claims[claim["claimName"]]
        else:
            source = folder / mount["name"]
            source.mkdir(parents=True)
            source.chmod(0o777)
            if secret := volumes[mount["name"]].get("secret"):
                for name, content in _secret(secret["secretName"], secrets).items():
                    (source / name).write_text(content)
        mounts[mount["mountPath"]] = source, not mount.get("readOnly")
    (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
    mounts["/etc/hosts"] = folder / "hosts", False
    mounts["/sys/fs/cgroup"] = _cgroup_files(folder / "cgroup", main["resources"]["limits"]), False

    env = {"HOSTNAME": metadata["name"]} | {entry["name"]: _value(entry, metadata, secrets) for entry in main["env"]}
    command = [*main.get("command", image.entrypoint), *main["args"]]
    [port] = [port["containerPort"] for port in main["ports"] if port["name"] == "http"]
    user = spec["securityContext"]["runAsUser"]
    with container(image, host, command, env=env, mounts=mounts, user=user, port=port) as server:
        yield server


def passes(server, pod, probe):
    """Sends one of the Pod's HTTP probes, such as "readinessProbe", and returns whether it succeeded."""
    [main] = pod["spec"]["containers"]
    check = main[probe]["httpGet"]
    assert check["port"] == "http"
    url = f"{check['scheme'].lower()}://{server.address}:{server.port}{check['path']}"
    try:
        # The kubelet checks no certificate.
        return httpx.get(url, timeout=main[probe]["timeoutSeconds"], trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False


def _value(entry, metadata, secrets):
    match entry:
        case {"value": value}:
            return value
        case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
            return metadata["labels"][re.fullmatch(r"metadata\.labels\['(.+)'\]", path)[1]]
        case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
            return _secret(name, secrets)[key]
    raise NotImplementedError(entry)


def _secret(name, secrets):
    [secret] = [secret for secret in secrets if secret["metadata"]["name"] == name]
    return {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}


def _cgroup_files(folder, limits):
    """Writes the files through which cgroup v2 shows a container its limits. Nothing enforces them."""
    folder.mkdir()
    amount, unit = re.fullmatch(r"(\d+)(\w+)", limits["memory"]).groups()
    (folder / "memory.max").write_text(str(int(amount) * _UNITS[unit]))
    (folder / "memory.current").write_text("0")
    (folder / "cpu.max").write_text(f"{int(limits['cpu']) * 100_000} 100000")
    return folder

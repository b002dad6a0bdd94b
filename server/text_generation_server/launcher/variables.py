"""Environment variables that are not simply a flag's value."""

import os

# New for each run. The shards answer only a router that presents it.
SHARD_TOKEN = "BENTHIC_SHARD_TOKEN"


def drop_service_links() -> dict[str, str]:
    """Kubernetes sets NAME_PORT=tcp://… for every Service called NAME. Unsets and returns those that flags read."""
    ports = ("PORT", "MASTER_PORT", "PROMETHEUS_PORT")
    return {name: os.environ.pop(name) for name in ports if "://" in os.environ.get(name, "")}


def prefix_caching() -> bool:
    """On if unset. Otherwise, as in TGI, any other value than these turns it off."""
    return os.environ.get("PREFIX_CACHING", "").strip().lower() in ("", "1", "true")

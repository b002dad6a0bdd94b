"""Environment variables that are not the value of a flag."""

import os

# This variable holds a token that is new for each run. The shards answer only a router that presents it.
SHARD_TOKEN_VARIABLE = "BENTHIC_SHARD_TOKEN"

_PORT_VARIABLES = ("PORT", "MASTER_PORT", "PROMETHEUS_PORT")


def drop_service_links() -> dict[str, str]:
    """Unsets and returns the Kubernetes service links that a flag would take for its port.

    Kubernetes sets NAME_PORT=tcp://… for every Service called NAME.
    """
    return {name: os.environ.pop(name) for name in _PORT_VARIABLES if "://" in os.environ.get(name, "")}

"""The launcher's settings: its flags, checked against each other, and the values that follow from them."""

import os
import re
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

from text_generation_server.launcher.addresses import LOOPBACK, IpAddress
from text_generation_server.launcher.args.declare import flag_name
from text_generation_server.launcher.args.flags import BoolValue, Flags
from text_generation_server.launcher.args.tgi_compat import (
    DEFAULT_MASTER_PORT,
    is_prefix_caching_enabled,
    read_wiggle_room,
)
from text_generation_server.launcher.hostname import parse_ip_address, resolve_hostname
from text_generation_server.shard.settings import BackendName, ShardConfig
from text_generation_server.system.errors import StartupError
from text_generation_server.system.gpus import count_visible_gpus, may_have_gpu

_CREDENTIALS = ("api_key", "api_key_file", "tls_cert", "tls_key", "master_secret")
_LOOKS_LIKE_FLAG = re.compile(r"--[a-z]+(-[a-z]+)*(=.*)?")


class MasterAddress(NamedTuple):
    """The address of the ranks' rendezvous."""

    host: str
    # This is 0 if any free port will do.
    port: int

    def __str__(self) -> str:
        return f"{self.host} port {self.port}"


@dataclass(frozen=True, kw_only=True)
class Settings(Flags):
    """The launcher's validated settings. Flags that contradict each other raise StartupError."""

    # Only vLLM's flags set these two. With None, PREFIX_CACHING decides.
    prefix_caching: bool | None = None
    has_wiggle_room: bool = True

    def __post_init__(self) -> None:
        self._check_credentials()
        self._check_token_limits()
        self._check_prefix_cache()
        self._check_sharding()
        self._check_hardware()

    @cached_property
    def shard_config(self) -> ShardConfig:
        """The shards' config, whose every field is the setting of the same name."""
        return ShardConfig(**{field.name: getattr(self, field.name) for field in fields(ShardConfig)})

    @cached_property
    def bind_address(self) -> IpAddress:
        """The IP address that the HTTP port listens on."""
        return resolve_hostname(self.hostname)

    @property
    def dns_name(self) -> str | None:
        """The value of --hostname if it is a name to look up, and None if it is an address."""
        return self.hostname.strip() if parse_ip_address(self.hostname) is None else None

    @property
    def trimmed_api_key(self) -> str | None:
        return self.api_key and _trim_secret(self.api_key)

    @property
    def requires_api_key(self) -> bool:
        return bool(self.trimmed_api_key or self.api_key_file)

    @property
    def shared_secret(self) -> bytes:
        """The HMAC key with which the hosts authenticate each other. It is empty with no --master-secret."""
        return os.fsencode(_trim_secret(self.master_secret or ""))

    @property
    def cors_origins(self) -> list[str]:
        return _split_commas(self.cors_allow_origin)

    @property
    def allowed_hosts(self) -> list[str]:
        """The Host headers for the router to accept. If it checks that header at all, --hostname is among them."""
        listed = _split_commas(self.allowed_host)
        address = self.bind_address
        router_checks_host = bool(listed) or (address.is_loopback and not self.requires_api_key)
        if not router_checks_host:
            return []
        if self.dns_name:
            return [*listed, self.dns_name]
        if address.is_loopback or address.is_unspecified:
            return listed
        return [*listed, str(address)]

    @property
    def max_prompt_tokens(self) -> int | None:
        """The value of --max-input-tokens, under either of its names."""
        return self.max_input_tokens or self.max_input_length

    @property
    def caches_prefixes(self) -> bool:
        return is_prefix_caching_enabled() if self.prefix_caching is None else self.prefix_caching

    @property
    def device_type(self) -> str | None:
        """The value of --device without its index, such as "cuda" for "cuda:1"."""
        return self.device.partition(":")[0] if self.device else None

    @property
    def runs_on_cpu(self) -> bool:
        """True if the model is certain to run on the CPU. A shard that finds no usable GPU also falls back to it."""
        if self.device:
            return self.device_type == "cpu"
        return self.backend is BackendName.CPU or not may_have_gpu()

    @cached_property
    def wiggle_room(self) -> float:
        """The value of TGI_WIGGLE_ROOM. Only Triton on a GPU uses it, so a wrong value stops no other server."""
        if not self.has_wiggle_room:
            return 1.0
        if self.backend is BackendName.AUTO:
            uses_triton = self.device_type in (None, "cuda")
        else:
            uses_triton = self.backend is BackendName.TRITON
        return read_wiggle_room() if uses_triton and not self.runs_on_cpu else ShardConfig.wiggle_room

    @cached_property
    def world_size(self) -> int:
        """The number of shards on all hosts together."""
        if self.num_shard:
            return self.num_shard
        may_use_every_gpu = self.backend is not BackendName.CPU and self.device in (None, "cuda")
        if may_use_every_gpu and self.sharded is not BoolValue.FALSE:
            return self.nnodes * max(count_visible_gpus(), 1)
        return self.nnodes

    @property
    def local_ranks(self) -> range:
        """The ranks of this host's shards."""
        shards_per_node = self.world_size // self.nnodes
        first_rank = self.node_rank * shards_per_node
        return range(first_rank, first_rank + shards_per_node)

    @property
    def master_address(self) -> MasterAddress:
        """The rendezvous address. The shards of a single host use loopback, whatever MASTER_ADDR says."""
        if self.nnodes > 1 and self.master_addr:
            return MasterAddress(self.master_addr, self.master_port or DEFAULT_MASTER_PORT)
        return MasterAddress(str(LOOPBACK), self.master_port or 0)

    def _check_credentials(self) -> None:
        for name in _CREDENTIALS:
            parsed = getattr(self, name)
            # typer parses an empty variable as None, so only the environment tells it from an unset one.
            value = os.environ.get(name.upper()) if parsed is None else str(parsed)
            if value is None:
                continue
            # An empty value most likely comes from an unset variable or an empty Kubernetes Secret. It must not leave
            # the server open.
            if not _trim_secret(value):
                raise StartupError(f"{flag_name(name)} ({name.upper()}) is empty: give it a value, or leave it unset")
            # In `--api-key $UNSET --json-output`, the next flag becomes the value.
            if _LOOKS_LIKE_FLAG.fullmatch(value):
                raise StartupError(f"{flag_name(name)} ({name.upper()}) has no value: what follows it is another flag")
        api_key = self.trimmed_api_key
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise StartupError("--api-key (API_KEY) holds characters that no HTTP header can carry")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise StartupError("--tls-cert (TLS_CERT) and --tls-key (TLS_KEY) go together: give both or neither")

    def _check_token_limits(self) -> None:
        if self.max_input_tokens and self.max_input_length:
            raise StartupError("--max-input-length is the older name of --max-input-tokens: give only one of them")
        prompt = self.max_prompt_tokens
        total = self.max_total_tokens
        if prompt and total and prompt >= total:
            raise StartupError(
                f"--max-input-tokens ({prompt}) must be below --max-total-tokens ({total}), to leave room for an answer"
            )
        # --max-batch-total-tokens has no effect on a GPU, where TGI's manifests often hold a stale value.
        if not self.runs_on_cpu:
            return
        cache = self.max_batch_total_tokens
        if prompt and cache and prompt >= cache:
            raise StartupError(
                f"--max-input-tokens ({prompt}) must be below --max-batch-total-tokens ({cache}), the size of the cache"
            )
        if total and cache and total > cache:
            raise StartupError(
                f"--max-total-tokens ({total}) cannot exceed --max-batch-total-tokens ({cache}), the size of the cache"
            )

    def _check_prefix_cache(self) -> None:
        if self.prefix_cache_size is not None and self.prefix_cache_dir is None:
            raise StartupError("--prefix-cache-size needs --prefix-cache-dir, the folder whose size it limits")
        if self.prefix_cache_size == 0:
            raise StartupError("--prefix-cache-size is 0: give a size such as 10GB, or leave --prefix-cache-dir out")
        if self.prefix_cache_dir and not self.caches_prefixes:
            raise StartupError(
                "--prefix-cache-dir needs prefix caching, which PREFIX_CACHING or --no-enable-prefix-caching turns off"
            )

    def _check_sharding(self) -> None:
        if self.sharded is BoolValue.TRUE and self.world_size == 1:
            raise StartupError("--sharded true needs at least 2 visible GPUs, or a --num-shard above 1")
        if self.node_rank >= self.nnodes:
            raise StartupError(f"--node-rank ({self.node_rank}) counts from 0, and must be below --nnodes")
        if self.world_size % self.nnodes:
            raise StartupError(
                f"--num-shard ({self.world_size}) counts all hosts' shards, and must be a multiple of --nnodes"
            )
        if self.nnodes > 1 and not self.master_addr:
            raise StartupError("--nnodes needs --master-addr: the address at which the other hosts can reach host 0")
        if self.world_size > 1 and self.master_address.port == self.port:
            raise StartupError(f"--port and --master-port are both {self.port}")
        if self.nnodes > 1 and not self.shared_secret:
            raise StartupError(
                "--nnodes needs MASTER_SECRET (or --master-secret), so that no stranger can join: "
                "give every host the same one, made with `openssl rand -hex 32`"
            )

    def _check_hardware(self) -> None:
        if self.backend is BackendName.CPU and self.device_type not in (None, "cpu"):
            raise StartupError(f"--backend cpu cannot run on --device {self.device}: use --backend reference")
        # Reading the property refuses a wrong TGI_WIGGLE_ROOM here, before the download.
        _ = self.wiggle_room


def _trim_secret(secret: str) -> str:
    """A Kubernetes Secret that was made from a file ends in a line break, and may begin with a byte order mark."""
    return secret.removeprefix("\ufeff").strip()


def _split_commas(values: list[str] | None) -> list[str]:
    """Flattens a repeatable flag, each of whose values may be a comma-separated list."""
    items = (item.strip() for value in values or () for item in value.split(","))
    return [item for item in items if item]

"""What the flags ask for, checked against each other."""

import os
import re
from dataclasses import dataclass
from functools import cached_property

from text_generation_server.launcher.addresses import LOOPBACK, IpAddress
from text_generation_server.launcher.args.declare import flag_name
from text_generation_server.launcher.args.flags import (
    Access,
    Batching,
    Hardware,
    Main,
    Model,
    Operation,
    Requests,
    Sharding,
)
from text_generation_server.launcher.args.parsers import Backend, Truth
from text_generation_server.launcher.args.tgi_compat import Ignored, Refused
from text_generation_server.launcher.hostname import bind_address, literal_address
from text_generation_server.system.errors import StartupError
from text_generation_server.system.gpus import may_have_gpu, visible_gpus

_TGI_MASTER_PORT = 29500
_CREDENTIALS = ("api_key", "api_key_file", "tls_cert", "tls_key", "master_secret")
_FLAG = re.compile(r"--[a-z]+(-[a-z]+)*(=.*)?")


@dataclass(frozen=True, kw_only=True)
class Settings(Main, Access, Model, Batching, Requests, Hardware, Sharding, Operation, Ignored, Refused):
    def __post_init__(self) -> None:
        self.refuse_any()
        self._check_credentials()
        self._check_lengths()
        self._check_shards()
        if self.backend is Backend.CPU and self.device_type not in (None, "cpu"):
            raise StartupError(f"--backend cpu cannot run on --device {self.device}: use --backend reference")

    @cached_property
    def host(self) -> IpAddress:
        return bind_address(self.hostname)

    @property
    def key(self) -> str | None:
        return self.api_key and _trimmed(self.api_key)

    @property
    def needs_key(self) -> bool:
        return bool(self.key or self.api_key_file)

    @property
    def secret(self) -> bytes:
        """What several hosts share."""
        return os.fsencode(_trimmed(self.master_secret or ""))

    @property
    def host_name(self) -> str | None:
        """--hostname, if it had to be looked up."""
        return self.hostname.strip() if literal_address(self.hostname) is None else None

    @property
    def origins(self) -> list[str]:
        return _split_commas(self.cors_allow_origin)

    @property
    def allowed_hosts(self) -> list[str]:
        """Wherever the router checks the Host header, clients may call it as --hostname does."""
        listed = _split_commas(self.allowed_host)
        is_checked = listed or (self.host.is_loopback and not self.needs_key)
        own = self.host_name or (None if self.host.is_loopback or self.host.is_unspecified else str(self.host))
        return [*listed, own] if is_checked and own else listed

    @property
    def longest_prompt(self) -> int | None:
        return self.max_input_tokens or self.max_input_length

    @property
    def device_type(self) -> str | None:
        return self.device.partition(":")[0] if self.device else None

    @property
    def runs_on_cpu(self) -> bool:
        if self.device:
            return self.device_type == "cpu"
        return self.backend is Backend.CPU or not may_have_gpu()

    @cached_property
    def world_size(self) -> int:
        """The number of shards on all hosts."""
        if self.num_shard:
            return self.num_shard
        takes_all_gpus = self.sharded is not Truth.FALSE and self.backend is not Backend.CPU
        return self.nnodes * (max(visible_gpus(), 1) if takes_all_gpus and self.device in (None, "cuda") else 1)

    @property
    def local_ranks(self) -> range:
        share = self.world_size // self.nnodes
        return range(self.node_rank * share, (self.node_rank + 1) * share)

    @property
    def master(self) -> tuple[str, int | None]:
        """With no port, any free one will do. The shards of one host meet on loopback, whatever MASTER_ADDR says."""
        if self.nnodes > 1 and self.master_addr:
            return self.master_addr, self.master_port or _TGI_MASTER_PORT
        return str(LOOPBACK), self.master_port

    def _check_credentials(self) -> None:
        # An empty one most likely comes from an unset variable or an empty Secret, and must not leave the server open.
        for name in _CREDENTIALS:
            # The parser reads an empty variable as None.
            value = os.environ.get(name.upper()) if getattr(self, name) is None else str(getattr(self, name))
            if value is not None and not _trimmed(value):
                raise StartupError(f"{flag_name(name)} ({name.upper()}) is empty: give it a value, or leave it unset")
            # As from `--api-key $UNSET --json-output`.
            if value is not None and _FLAG.fullmatch(value):
                raise StartupError(f"{flag_name(name)} ({name.upper()}) has no value: what follows it is another flag")
        if self.key and not (self.key.isascii() and self.key.isprintable()):
            raise StartupError("--api-key (API_KEY) holds characters that no HTTP header can carry")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise StartupError("--tls-cert (TLS_CERT) and --tls-key (TLS_KEY) go together: give both or neither")

    def _check_lengths(self) -> None:
        if self.max_input_tokens and self.max_input_length:
            raise StartupError("--max-input-length is the older name of --max-input-tokens: give only one of them")
        prompt, total, cache = self.longest_prompt, self.max_total_tokens, self.max_batch_total_tokens
        if prompt and total and prompt >= total:
            raise StartupError(
                f"--max-input-tokens ({prompt}) must be below --max-total-tokens ({total}), to leave room for an answer"
            )
        # Elsewhere the flag has no effect, and TGI's manifests hold stale values.
        if not self.runs_on_cpu:
            return
        if prompt and cache and prompt >= cache:
            raise StartupError(
                f"--max-input-tokens ({prompt}) must be below --max-batch-total-tokens ({cache}), the size of the cache"
            )
        if total and cache and total > cache:
            raise StartupError(
                f"--max-total-tokens ({total}) cannot exceed --max-batch-total-tokens ({cache}), the size of the cache"
            )

    def _check_shards(self) -> None:
        if self.sharded is Truth.TRUE and self.world_size == 1:
            raise StartupError("--sharded true needs at least 2 visible GPUs, or a --num-shard above 1")
        if self.node_rank >= self.nnodes:
            raise StartupError(f"--node-rank ({self.node_rank}) counts from 0, and must be below --nnodes")
        if self.world_size % self.nnodes:
            raise StartupError(
                f"--num-shard ({self.world_size}) counts all hosts' shards, and must be a multiple of --nnodes"
            )
        if self.nnodes > 1 and not self.master_addr:
            raise StartupError("--nnodes needs --master-addr: the address at which the other hosts can reach host 0")
        if self.world_size > 1 and self.master[1] == self.port:
            raise StartupError(f"--port and --master-port are both {self.port}")
        if self.nnodes > 1 and not self.secret:
            raise StartupError(
                "--nnodes needs MASTER_SECRET (or --master-secret), so that no stranger can join: "
                "give every host the same one, made with `openssl rand -hex 32`"
            )


def _trimmed(secret: str) -> str:
    """A Secret that was made from a file ends in a line break, and may begin with a byte order mark."""
    return secret.removeprefix("\ufeff").strip()


def _split_commas(values: list[str] | None) -> list[str]:
    items = (item.strip() for value in values or () for item in value.split(","))
    return [item for item in items if item]

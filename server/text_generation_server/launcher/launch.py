"""The life of a server. Whatever can refuse to start comes before whatever is slow."""

import os
import platform
from importlib import metadata

from loguru import logger
from rich.filesize import decimal

from text_generation_server.launcher.addresses import free_port
from text_generation_server.launcher.args.settings import Settings
from text_generation_server.launcher.instruction_set import instruction_set
from text_generation_server.launcher.node import Node
from text_generation_server.launcher.preflight import prepare
from text_generation_server.launcher.scratch import reserve_sockets, scratch_folder, stand_ins
from text_generation_server.launcher.supervisor import Supervisor
from text_generation_server.system.gpus import ask_driver
from text_generation_server.system.resources import available_memory, usable_cores
from text_generation_server.system.sockets import HTTP_FLAGS, MASTER_FLAGS


def launch(settings: Settings) -> None:
    """Serves until a signal raises KeyboardInterrupt, or a failure StartupError."""
    if settings.env:
        log_environment()
    # A shard would find a wrong BENTHIC_MAX_ISA only after the download.
    instruction_set()
    free_port(str(settings.host), settings.port, HTTP_FLAGS)
    if settings.world_size > 1 and settings.node_rank == 0:
        free_port(*settings.master, MASTER_FLAGS)
    prefix = settings.shard_uds_path
    with (
        scratch_folder(*[prefix.parent] if prefix else []) as scratch,
        reserve_sockets(prefix or scratch / "shard", settings.local_ranks) as sockets,
    ):
        checkpoint = prepare(settings, scratch)
        with Supervisor(os.environ | stand_ins(scratch), json_output=settings.json_output) as supervisor:
            Node(settings, checkpoint, sockets, supervisor).run()


def log_environment() -> None:
    packages = ", ".join(f"{name} {_version(name)}" for name in ("benthic", "torch", "triton", "huggingface_hub"))
    logger.info("Versions: {}, Python {}", packages, platform.python_version())
    logger.info("Host: {}, {} cores, {} free", platform.platform(), usable_cores(), decimal(available_memory()))
    for gpu in ask_driver("index,name,memory.total,compute_cap,driver_version") or ["none that nvidia-smi lists"]:
        logger.info("GPU: {}", gpu)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"

"""The order of start-up. Every check that can refuse to start comes before the slow download and load."""

import os
import platform
from importlib import metadata

from loguru import logger
from rich.filesize import decimal

from text_generation_server.launcher.addresses import probe_port
from text_generation_server.launcher.args.settings import Settings
from text_generation_server.launcher.checkpoint_digest import CheckpointDigest
from text_generation_server.launcher.instruction_set import detect_instruction_set
from text_generation_server.launcher.node import Node
from text_generation_server.launcher.preflight import run_preflight
from text_generation_server.launcher.scratch import fallback_env, reserve_sockets, scratch_folder
from text_generation_server.launcher.supervisor import Supervisor
from text_generation_server.shard.kv_connector.folder import open_private_folder
from text_generation_server.system.gpus import query_nvidia_smi
from text_generation_server.system.resources import available_memory, usable_cores
from text_generation_server.system.sockets import HTTP_FLAGS, MASTER_FLAGS


def launch(settings: Settings) -> None:
    """Runs the server until a stop signal raises KeyboardInterrupt, or a failure raises StartupError."""
    if settings.env:
        _log_environment()
    # A shard would find a wrong BENTHIC_MAX_ISA only after the download.
    detect_instruction_set()
    _check_ports(settings)
    cache_folder = open_private_folder(settings.prefix_cache_dir) if settings.prefix_cache_dir else None
    socket_prefix = settings.shard_uds_path
    # On a read-only root, the folder that the user chose for the sockets may be the only writable one.
    fallback_folders = [socket_prefix.parent] if socket_prefix else []
    with (
        scratch_folder(*fallback_folders) as scratch,
        reserve_sockets(socket_prefix or scratch / "shard", settings.local_ranks) as uds_paths,
    ):
        checkpoint = run_preflight(settings, scratch)
        digest = CheckpointDigest.compute(checkpoint, cache_folder) if cache_folder else None
        with Supervisor(os.environ | fallback_env(scratch), json_output=settings.json_output) as supervisor:
            Node(settings, checkpoint, uds_paths, supervisor, digest).run()


def _check_ports(settings: Settings) -> None:
    probe_port(str(settings.bind_address), settings.port, HTTP_FLAGS)
    if settings.world_size > 1 and settings.node_rank == 0:
        probe_port(*settings.master_address, MASTER_FLAGS)


def _log_environment() -> None:
    """Logs the versions and the hardware, for --env."""
    packages = ("benthic", "torch", "triton", "huggingface_hub")
    versions = ", ".join(f"{package} {_installed_version(package)}" for package in packages)
    logger.info("Versions: {}, Python {}", versions, platform.python_version())
    logger.info("Host: {}, {} cores, {} free", platform.platform(), usable_cores(), decimal(available_memory()))
    gpus = query_nvidia_smi("index,name,memory.total,compute_cap,driver_version")
    for gpu in gpus or ["none that nvidia-smi lists"]:
        logger.info("GPU: {}", gpu)


def _installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"

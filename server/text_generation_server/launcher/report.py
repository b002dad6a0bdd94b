"""`--env`: what a bug report needs to know of the machine."""

import platform
from importlib import metadata

from loguru import logger
from rich.filesize import decimal

from text_generation_server.system.gpus import ask_driver
from text_generation_server.system.resources import available_memory, usable_cores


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

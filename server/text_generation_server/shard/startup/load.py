"""Loading one rank's weights, with progress in the log."""

import time
from pathlib import Path

from loguru import logger

from text_generation_kernels.backend import Backend
from text_generation_server.checkpoint.gguf.model import is_gguf
from text_generation_server.checkpoint.quant_config import Quantize
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.model_loader.load import LoadedModel, load_model
from text_generation_server.shard.settings import ShardConfig
from text_generation_server.system.logs import ThrottledLog

_SECONDS_BETWEEN_PROGRESS = 3


def load_weights(path: Path, backend: Backend, ranks: Ranks, config: ShardConfig) -> LoadedModel:
    progress = ThrottledLog(_SECONDS_BETWEEN_PROGRESS)

    def log_progress(fraction: float) -> None:
        progress.info(f"Loading the weights: {fraction:.0%}")

    started = time.monotonic()
    speculative = config.speculate > 0
    # As in vLLM, "gguf" names any GGUF file, even an unquantised one.
    quantize = None if config.quantize is Quantize.GGUF and is_gguf(path) else config.quantize
    loaded = load_model(path, backend, ranks, quantize, log_progress, speculative)
    logger.info("Loaded the weights ({}) in {:.1f} s", loaded.quantization or "unquantised", time.monotonic() - started)
    if speculative and loaded.model.draft_model:
        logger.info("Drafting with the checkpoint's MTP layer, or by n-gram look-up where that promises more")
    elif speculative:
        logger.info("Drafting by n-gram look-up, as the checkpoint has no MTP layer that Benthic can run")
    return loaded

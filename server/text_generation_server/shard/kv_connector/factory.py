"""Opening the prefix cache on disk: which files a rank may use, and which it answers for."""

import hashlib
from collections.abc import Iterator
from importlib import metadata

from loguru import logger
from rich.filesize import decimal

from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.shard.kv_cache import BLOCK_SIZE, all_specs
from text_generation_server.shard.kv_connector.base import KVConnector
from text_generation_server.shard.kv_connector.disk import DiskConnector
from text_generation_server.shard.kv_connector.files import BlockFile, BlockFiles, FileStatus, Namespace, size_on_disk
from text_generation_server.shard.kv_connector.folder import open_private_folder
from text_generation_server.shard.kv_connector.memory import BlockMemory
from text_generation_server.shard.kv_connector.reports import Reporter
from text_generation_server.shard.kv_connector.store import DiskStore
from text_generation_server.shard.model_runner import ModelRunner
from text_generation_server.shard.settings import DEFAULT_PREFIX_CACHE_BYTES, ShardConfig
from text_generation_server.system.errors import StartupError


def make_connector(
    runner: ModelRunner, ranks: Ranks, config: ShardConfig, checkpoint_digest: str | None
) -> KVConnector | None:
    """Returns the connector for --prefix-cache-dir, or None if that is not set."""
    if config.prefix_cache_dir is None:
        return None
    if not checkpoint_digest:
        raise StartupError("A shard keeps its prefix cache on disk only with the checkpoint's digest")
    files = BlockFiles(open_private_folder(config.prefix_cache_dir))
    namespace = _namespace(runner, ranks, config, checkpoint_digest)
    found = list(_find_files(files, namespace, ranks))
    max_bytes = (config.prefix_cache_size or DEFAULT_PREFIX_CACHE_BYTES) // ranks.local_world_size
    memory = BlockMemory(all_specs(runner.model), runner.kv_cache.tensors())

    max_tokens = max_bytes // size_on_disk(memory.block_bytes(is_sliding_window=False)) * BLOCK_SIZE
    logger.info(
        "The prefix cache on disk has {} blocks of this model, and room for up to {} tokens in {}",
        sum(file.namespace == namespace for file, _ in found),
        max_tokens,
        decimal(max_bytes),
    )
    if not max_tokens:
        logger.warning("--prefix-cache-size is too small for one block, so nothing is kept on disk")
    reporter = Reporter()
    return DiskConnector(memory, DiskStore(files, namespace, max_bytes, found, reporter), reporter)


def _namespace(runner: ModelRunner, ranks: Ranks, config: ShardConfig, checkpoint_digest: str) -> Namespace:
    """Hashes all that decides a block's bytes, apart from the tokens and the salt, which its key covers."""
    backend = runner.backend
    shared_by_ranks = (
        metadata.version("benthic"),
        checkpoint_digest,
        config.quantize,
        backend.name,
        backend.device.type,
        backend.dtype,
        backend.cache_dtype,
        len(runner.kv_cache.draft_layers),
        ranks.world_size,
        ranks.expert_parallel,
    )
    shapes = [(tuple(tensor.shape[1:]), tensor.dtype) for tensor in runner.kv_cache.tensors()]
    layout = (BLOCK_SIZE, all_specs(runner.model), shapes)
    return Namespace(_digest(shared_by_ranks)[:32], str(ranks.rank), _digest(layout)[:8])


def _digest(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _find_files(files: BlockFiles, own: Namespace, ranks: Ranks) -> Iterator[tuple[BlockFile, FileStatus]]:
    """Yields this rank's files and its share of other models', so that a host's ranks bound the whole folder."""
    for namespace in files.namespaces():
        is_other_rank = namespace.model == own.model and namespace.rank != own.rank
        for file, status in () if is_other_rank else files.scan(namespace):
            if namespace == own or int.from_bytes(file.key) % ranks.local_world_size == ranks.local_rank:
                yield file, status

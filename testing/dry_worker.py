"""A whole worker for dry runs. It is apart from `dry_run`, which must need no package but torch and Triton."""

from pathlib import Path

from dry_run import dry_model_runner
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.shard.structured_output.masks import StructuredOutputManager
from text_generation_server.shard.worker import Worker


def dry_worker(config, gpu, **options):
    """Returns rank 0's worker around `dry_model_runner`. It has no tokenizer, and so takes no grammar."""
    runner = dry_model_runner(config, gpu, **options)
    return Worker(runner, StructuredOutputManager(Path(__file__).parent, runner.vocab_size, Ranks()))

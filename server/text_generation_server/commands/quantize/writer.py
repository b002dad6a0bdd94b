"""Runs a plan's jobs on a thread pool, and writes their tensors into numbered safetensors files."""

import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from loguru import logger
from tqdm import tqdm

from text_generation_server.commands.quantize.jobs import ErrorStats, Job, SliceReader, output_bytes
from text_generation_server.commands.quantize.safetensors_writer import (
    SafetensorsWriter,
    TensorSpec,
    weights_file_names,
    write_index,
)
from text_generation_server.commands.quantize.up_projection import JoiningLoader
from text_generation_server.model_loader.source import ModelSource
from text_generation_server.system.logs import LoggedProgress
from text_generation_server.system.resources import usable_cores

# This bounds the memory. Each thread takes up to about 200 MB, for its slices and for mapped pages of the source.
_MAX_THREADS = 4


def write_weights(source: ModelSource, jobs: Sequence[Job], folder: Path, max_file_bytes: int) -> list[ErrorStats]:
    """Writes the weights files and their index, and returns the rounding error of each layer that was converted."""
    jobs_by_file = _assign_to_files(jobs, max_file_bytes)
    specs_by_file = {file_name: _merged_specs(file_jobs) for file_name, file_jobs in jobs_by_file.items()}
    total_bytes = output_bytes(jobs)
    runner = _JobRunner(source)
    errors = []
    progress_class = tqdm if sys.stdout.isatty() else LoggedProgress
    with (
        progress_class(desc="Quantising", total=total_bytes, unit="B", unit_scale=True, file=sys.stdout) as progress,
        _thread_pool() as pool,
    ):
        for file_name, file_jobs in jobs_by_file.items():
            with (folder / file_name).open("wb") as file:
                writer = SafetensorsWriter(file, specs_by_file[file_name])
                for job, error in zip(file_jobs, pool.map(partial(runner.run, writer), file_jobs), strict=True):
                    if error is not None:
                        errors.append(error)
                    progress.update(output_bytes([job]))
                assert writer.is_complete
            progress.clear()
            logger.info("Finished {}: {:.0%} done", file_name, progress.n / total_bytes)
    if len(specs_by_file) > 1:
        write_index(folder, specs_by_file)
    return errors


def _assign_to_files(jobs: Sequence[Job], max_file_bytes: int) -> dict[str, list[Job]]:
    """Fills files with jobs, in order. A job that is over the limit gets a file of its own.

    A job is never split, so a layer's codes and scales share a file. Tools that work file by file rely on that.
    """
    files: list[list[Job]] = []
    free_bytes = 0
    for job in jobs:
        job_bytes = output_bytes([job])
        if not files or job_bytes > free_bytes:
            files.append([])
            free_bytes = max_file_bytes
        files[-1].append(job)
        free_bytes -= job_bytes
    return dict(zip(weights_file_names(len(files)), files, strict=True))


def _merged_specs(jobs: Sequence[Job]) -> dict[str, TensorSpec]:
    return {name: spec for job in jobs for name, spec in job.specs.items()}


class _JobRunner(threading.local):
    """Runs jobs with a separate reader for each thread, because `Tensors` is not thread-safe."""

    def __init__(self, source: ModelSource) -> None:
        # `threading.local` calls this again in each thread that uses the object.
        self._reader = SliceReader(source.open_tensors(), JoiningLoader(source.loader))

    def run(self, writer: SafetensorsWriter, job: Job) -> ErrorStats | None:
        return job.run(self._reader, writer)


@contextmanager
def _thread_pool() -> Iterator[ThreadPoolExecutor]:
    # A job on each core is faster than all cores on each small op, above all on a busy machine, where torch's own
    # threads spin.
    num_cores = usable_cores()
    num_threads = min(num_cores, _MAX_THREADS)
    pool = ThreadPoolExecutor(num_threads, initializer=torch.set_num_threads, initargs=(num_cores // num_threads,))
    try:
        yield pool
    finally:
        # After an error or an interrupt, this waits only for the jobs that have begun.
        pool.shutdown(cancel_futures=True)

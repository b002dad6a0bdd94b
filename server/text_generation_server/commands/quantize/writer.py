"""Running a plan's jobs on a few threads, into numbered files."""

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

from text_generation_server.commands.quantize.jobs import Job, Loss, Reader
from text_generation_server.commands.quantize.safetensors_writer import TensorFile, file_names, total_bytes, write_index
from text_generation_server.model_loader.source import Source
from text_generation_server.system.logs import LoggedProgress
from text_generation_server.system.resources import usable_cores
from text_generation_server.weights.tensors import Tensors

# Each takes up to about 200 MB, in slabs and in mapped pages of the source.
_MOST_WORKERS = 4


def written_bytes(*jobs: Job) -> int:
    return sum(total_bytes(job.specs.values()) for job in jobs)


def write_weights(source: Source, jobs: Sequence[Job], folder: Path, file_bytes: int) -> list[Loss]:
    files, total = _fill_files(jobs, file_bytes), written_bytes(*jobs)
    specs = [{name: spec for job in own_jobs for name, spec in job.specs.items()} for own_jobs in files]
    worker, losses = _Worker(source), []
    bar = tqdm if sys.stdout.isatty() else LoggedProgress
    with bar(desc="Quantising", total=total, unit="B", unit_scale=True, file=sys.stdout) as progress, _pool() as pool:
        for name, own_jobs, own_specs in zip(file_names(len(files)), files, specs, strict=True):
            with (folder / name).open("wb") as stream:
                file = TensorFile(stream, own_specs)
                for job, loss in zip(own_jobs, pool.map(partial(worker.run, file), own_jobs), strict=True):
                    if loss:
                        losses.append(loss)
                    progress.update(written_bytes(job))
                assert file.is_full
            progress.clear()
            logger.info("Finished {}: {:.0%} done", name, progress.n / total)
    if len(files) > 1:
        write_index(folder, specs)
    return losses


def _fill_files(jobs: Sequence[Job], file_bytes: int) -> list[list[Job]]:
    """A layer's codes and scales share a file, which tools that work file by file rely on."""
    files: list[list[Job]] = []
    room = 0
    for job in jobs:
        size = written_bytes(job)
        if not files or size > room:
            files.append([])
            room = file_bytes
        files[-1].append(job)
        room -= size
    return files


class _Worker(threading.local):
    """Each thread has its own reader, since one keeps a file mapped."""

    def __init__(self, source: Source) -> None:
        self._reader = Reader(Tensors(source.headers), source.loader)

    def run(self, file: TensorFile, job: Job) -> Loss | None:
        return job.run(self._reader, file)


@contextmanager
def _pool() -> Iterator[ThreadPoolExecutor]:
    # A job for each core beats all cores on each small op, above all on a busy machine, where torch's threads spin.
    cores = usable_cores()
    workers = min(cores, _MOST_WORKERS)
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(cores // workers,))
    try:
        yield pool
    finally:
        # After an error or an interrupt, only the jobs that have begun are waited for.
        pool.shutdown(cancel_futures=True)

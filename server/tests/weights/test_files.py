"""Reading weights files: the right bytes in every way, and an error for a file that changes while it is in use."""

import os
import random
import resource

import pytest
import torch
from safetensors.torch import save_file

from text_generation_server.checkpoint.safetensors_headers import read_headers
from text_generation_server.distributed.parallel_state import Ranks
from text_generation_server.system.errors import CheckpointChangedError
from text_generation_server.weights import files as files_module
from text_generation_server.weights.files import WeightsFiles
from text_generation_server.weights.loader import Weights
from text_generation_server.weights.tensors import Tensors

CONTENTS = random.Random(0).randbytes(1_500_003)


@pytest.fixture(params=[False, True], ids=["buffered", "direct"])
def opened(request, tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(CONTENTS)
    # A change must not fall in the same tick of the file system's clock as the writing did.
    os.utime(path, (1e9, 1e9))
    files = WeightsFiles()
    files.open([path])
    files.bypasses_page_cache = request.param
    return files, path


def test_any_range_is_read_and_stays_as_it_was_read(opened, monkeypatch):
    monkeypatch.setattr(files_module, "_MIN_BYTES_PER_THREAD", 100_000)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    files, path = opened
    rng = random.Random(0)
    ranges = [(0, len(CONTENTS)), (7, 7), (4096, 1 << 20), (len(CONTENTS) - 300_001, len(CONTENTS))]
    ranges += [sorted(rng.sample(range(len(CONTENTS)), 2)) for _ in range(20)]
    # Views outlive the tensors that they were cut from, and must keep their buffers from being used again.
    tails = [files.read(path, start, stop - start)[1:] for start, stop in ranges]
    assert [bytes(tail.numpy()) for tail in tails] == [CONTENTS[start + 1 : stop] for start, stop in ranges]
    assert files.read_bytes == sum(stop - start for start, stop in ranges)


def test_values_at_an_odd_offset_are_aligned_in_memory(opened):
    files, path = opened
    values = files.read(path, 3, 1 << 20, torch.int32)
    assert values.data_ptr() % 4 == 0
    assert bytes(values.numpy()) == CONTENTS[3 : 3 + (1 << 20)]


def overwrite(path):
    with path.open("r+b") as file:
        file.write(b"other")


def overwrite_and_restore_the_times(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        overwrite(path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("size", [100, 1 << 20])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (overwrite, "was changed"),
        (overwrite_and_restore_the_times, "was changed"),
        (lambda path: os.truncate(path, 0), "was cut off"),
        (lambda path: os.truncate(path, 700_001), "was cut off"),
        (lambda path: os.truncate(path, len(CONTENTS) - 1), "was cut off"),
    ],
)
def test_a_file_that_changes_is_named_in_every_later_read(opened, change, message, size):
    files, path = opened
    change(path)
    for _ in range(2):
        with pytest.raises(CheckpointChangedError, match=f"weights {message} while it was in use"):
            files.read(path, 5000, size)


def replace(path):
    path.with_name("new").write_bytes(b"other")
    path.with_name("new").rename(path)


@pytest.mark.parametrize(
    "change",
    [
        replace,
        lambda path: path.unlink(),
        lambda path: path.rename(path.with_name("moved")),
        lambda path: path.chmod(0o400),
        lambda path: path.with_name("link").hardlink_to(path),
    ],
)
def test_a_file_whose_bytes_are_untouched_is_still_read(opened, change):
    files, path = opened
    change(path)
    for _ in range(2):
        assert bytes(files.read(path, 0, len(CONTENTS)).numpy()) == CONTENTS


def test_more_files_can_be_open_than_the_soft_limit_allows(tmp_path):
    paths = [tmp_path / str(number) for number in range(600)]
    for path in paths:
        path.write_bytes(b"x")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        files = WeightsFiles()
        files.open(paths)
        assert files.read(paths[-1], 0, 1).tolist() == list(b"x")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_single_rows_of_a_table_are_read_without_the_rest(tmp_path):
    table = torch.randn(5000, 24).to(torch.float8_e4m3fn)
    save_file({"before": torch.ones(3), "table": table}, tmp_path / "model.safetensors")
    tensors = Tensors(read_headers([tmp_path / "model.safetensors"]))
    read = Weights(tensors, Ranks()).open_table("table", (5000, 24), ["F8_E4M3"])
    ids = [4999, 0, 17, 17, 2500]
    assert torch.equal(read(ids).float(), table.float()[ids])
    assert (tensors.files.read_bytes, list(tensors.unused)) == (4 * 24, ["before"])
    assert read([]).shape == (0, 24)
    for outside in -1, 5000:
        with pytest.raises(IndexError, match="only the rows 0 to 4999"):
            read([3, outside])

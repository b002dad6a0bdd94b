"""Reading GGUF headers: against the `gguf` package for sound files, and by their refusals for the others."""

import os
import random
import shlex
import struct
import subprocess
import tracemalloc

import gguf
import numpy as np
import pytest

from gguf_files import write_file
from text_generation_server.checkpoint.gguf.header import MAX_HEADER_BYTES, parse_header
from text_generation_server.checkpoint.gguf.model import is_gguf, read_gguf
from text_generation_server.checkpoint.gguf.types import BLOCK_SIZES, TYPE_NAMES
from text_generation_server.system.errors import StartupError

TYPES = gguf.GGMLQuantizationType
VALUES = gguf.GGUFValueType
HUGE = 2**63


def string(text):
    data = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(data)) + data


def key(name, value_type, value):
    return string(name) + struct.pack("<I", value_type) + value


def integer_key(name, value):
    return key(name, VALUES.UINT32, struct.pack("<I", value))


def array(item_type, count, items=b""):
    return struct.pack("<IQ", item_type, count) + items


def tensor(name="w", sizes=(32,), type_id=TYPES.F32, offset=0):
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, type_id, offset)


def raw_file(keys=(), tensors=(), version=3):
    """Returns the bytes of a file which the `gguf` package may refuse to write."""
    return b"".join([b"GGUF", struct.pack("<IQQ", version, len(tensors), len(keys)), *keys, *tensors, bytes(1024)])


def refusal(path):
    with pytest.raises(StartupError) as error:
        read_gguf(path)
    return str(error.value)


def add_every_kind_of_value(writer):
    for value_type in VALUES:
        if value_type not in (VALUES.STRING, VALUES.ARRAY):
            value = {"F": -0.375, "I": -100, "U": 200, "B": True}[value_type.name[0]]
            writer.add_key_value(f"one.{value_type.name}", value, value_type)
            writer.add_key_value(f"many.{value_type.name}", [value] * 3, VALUES.ARRAY, sub_type=value_type)
    writer.add_string("text", "<｜User｜>\n\0é")
    writer.add_array("texts", ["", "Ġa b", "\U0001f41f"])


def test_the_types_are_those_of_the_gguf_package():
    assert {member.value: member.name for member in TYPES}.items() <= TYPE_NAMES.items()
    for name in BLOCK_SIZES.keys() - {"F8_E4M3"}:
        assert BLOCK_SIZES[name] == gguf.GGML_QUANT_SIZES[TYPES[name]]


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_a_file_reads_as_the_gguf_package_reads_it(tmp_path, alignment):
    def prepare(writer):
        add_every_kind_of_value(writer)
        if alignment:
            writer.add_custom_alignment(alignment)
        rng = np.random.default_rng(0)
        for name in sorted(BLOCK_SIZES.keys() - {"F8_E4M3"}):
            blocks = rng.integers(256, size=(3, 5, 2 * BLOCK_SIZES[name].bytes), dtype=np.uint8)
            writer.add_tensor(name, blocks, raw_dtype=TYPES[name])

    [path] = write_file(tmp_path / "model.gguf", prepare=prepare)
    model, reader = read_gguf(path), gguf.GGUFReader(path)
    assert model.metadata == {name: field.contents() for name, field in reader.fields.items() if name[:5] != "GGUF."}
    assert {name: (ours.type, ours.shape, ours.offset, ours.nbytes) for name, ours in model.tensors.items()} == {
        theirs.name: (theirs.tensor_type.name, tuple(theirs.shape[::-1]), theirs.data_offset, theirs.n_bytes)
        for theirs in reader.tensors
    }


def test_a_large_vocabulary_takes_few_reads_and_little_of_the_file():
    tokens = [f"token {index}" for index in range(160_000)]
    data = raw_file([key("tokens", VALUES.ARRAY, array(VALUES.STRING, len(tokens), b"".join(map(string, tokens))))])
    counts = []

    def read_range(offset, count):
        counts.append(count)
        return data[offset : offset + count].ljust(count, b"\0")

    assert parse_header("model", 10**12, read_range).metadata == {"tokens": tokens}
    assert len(counts) <= 6
    assert sum(counts) <= 2 * len(data)


def test_version_2_nested_arrays_scalar_tensors_and_bad_utf8_are_read(tmp_path):
    nested = array(VALUES.ARRAY, 2, array(VALUES.UINT8, 2, b"\1\2") + array(VALUES.STRING, 0))
    keys = [key("nested", VALUES.ARRAY, nested), key("name", VALUES.STRING, string(b"caf\xe9"))]
    path = tmp_path / "model.gguf"
    path.write_bytes(raw_file(keys, [tensor("scale", sizes=()), tensor("w", (4, 2), 43, offset=32)], version=2))
    model = read_gguf(path)
    assert model.metadata == {"nested": [[1, 2], []], "name": "caf\ufffd"}
    assert [(found.type, found.shape, found.nbytes) for found in model.tensors.values()] == [
        ("F32", (), 4),
        ("F8_E4M3", (2, 4), 8),
    ]


BAD_FILES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "web page": b"\n<!DOCTYPE html><html>",
    "GGML format": b"tjgg\3\0\0\0",
    "is not a GGUF file": b"\x1b[2J" + bytes(100),
    "GGUF version 1": raw_file(version=1),
    "GGUF version 4": raw_file(version=4),
    "big-endian": b"GGUF\0\0\0\3" + bytes(16),
    "the number of tensors is 9,223": b"GGUF" + struct.pack("<IQQ", 3, HUGE, 0),
    "the number of keys is 9,223": b"GGUF" + struct.pack("<IQQ", 3, 0, HUGE),
    "the length of a key is 9,223": raw_file([struct.pack("<Q", HUGE)]),
    "the length of a string in k is 9,223": raw_file([key("k", VALUES.STRING, struct.pack("<Q", HUGE))]),
    "over 200 MB": raw_file([key("k", VALUES.STRING, struct.pack("<Q", MAX_HEADER_BYTES))]),
    "k has 9,223": raw_file([key("k", VALUES.ARRAY, array(VALUES.STRING, HUGE))]),
    "nests arrays": raw_file([key("k", VALUES.ARRAY, array(VALUES.ARRAY, 1) * 5000)]),
    "unknown value type 13": raw_file([key("k", 13, b"")]),
    "the key k twice": raw_file([integer_key("k", 1)] * 2),
    r"name is 'a\nb'": raw_file(tensors=[tensor("a\nb")]),
    "the rank of w is 5": raw_file(tensors=[tensor(sizes=(1,) * 5)]),
    "w has a size of 9,223": raw_file(tensors=[tensor(sizes=(0, HUGE))]),
    "w has the type TQ1_0 (34)": raw_file(tensors=[tensor(type_id=34)]),
    "w has the type Q4_0_4_4 (31)": raw_file(tensors=[tensor(type_id=31)]),
    "w has the unknown type 60.": raw_file(tensors=[tensor(type_id=60)]),
    "unknown type 144, perhaps one of ik_llama.cpp's": raw_file(tensors=[tensor(type_id=144)]),
    "w has rows of 128 weights": raw_file(tensors=[tensor(sizes=(128, 2), type_id=TYPES.Q4_K)]),
    "w is not aligned": raw_file(tensors=[tensor(offset=8)]),
    "a and b overlap": raw_file(tensors=[tensor("b", offset=96), tensor("a")]),
    "repeats the tensor w": raw_file(tensors=[tensor(), tensor(offset=128)]),
    "is cut off": raw_file(tensors=[tensor(offset=HUGE)]),
    "general.alignment (0)": raw_file([integer_key("general.alignment", 0)]),
    "power of two": raw_file([integer_key("general.alignment", 48)]),
    "split.count (1000000)": raw_file([integer_key("split.count", 10**6)]),
    "split.no (2)": raw_file([integer_key("split.count", 2), integer_key("split.no", 2)]),
    "LoRA adapter": raw_file([key("general.type", VALUES.STRING, string("adapter"))]),
    "importance matrix": raw_file([key("general.type", VALUES.STRING, string("imatrix"))]),
    "multimodal projector": raw_file([key("general.architecture", VALUES.STRING, string("clip"))]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, cause):
    path = tmp_path / "model.gguf"
    path.write_bytes(BAD_FILES[cause])
    message = refusal(path)
    assert message.startswith(str(path))
    assert cause in message
    assert message.isprintable()


def test_a_file_that_ends_at_any_byte_is_cut_off(tmp_path):
    [path] = write_file(tmp_path / "model.gguf", num_tensors=1, prepare=add_every_kind_of_value)
    [last] = read_gguf(path).tensors.values()
    # The padding after the last tensor is not needed.
    os.truncate(path, last.offset + last.nbytes)
    read_gguf(path)
    for size in reversed(range(1, last.offset + last.nbytes)):
        os.truncate(path, size)
        assert f"{path} is cut off" in refusal(path)


def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert not is_gguf(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path / "pipe")


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_is_read_from_any_part(tmp_path, small_first_shard):
    parts = write_file(tmp_path / "a [b]* é.gguf", 5, tensors_per_part=2, small_first_shard=small_first_shard)
    places = {found.name: (part, found.data_offset) for part in parts for found in gguf.GGUFReader(part).tensors}
    for part in parts:
        model = read_gguf(part)
        assert model.files == tuple(parts)
        assert model.metadata["general.architecture"] == "llama"
        assert {name: (found.file, found.offset) for name, found in model.tensors.items()} == places


def test_links_are_followed_only_as_far_as_the_name_of_a_part(tmp_path):
    parts = write_file(tmp_path / "snapshot/model.gguf", tensors_per_part=2)
    for index, part in enumerate(parts):
        part.symlink_to(part.rename(tmp_path / f"blob-{index}"))
    (tmp_path / "current.gguf").symlink_to(parts[1].relative_to(tmp_path))
    assert read_gguf(parts[1]).files == read_gguf(tmp_path / "current.gguf").files == tuple(parts)
    assert "must end in -00002-of-00002.gguf" in refusal(tmp_path / "blob-1")


def test_a_file_that_was_merged_from_a_split_is_whole(tmp_path):
    path = tmp_path / "model-00001-of-00003.gguf"
    split_keys = [integer_key("split.no", 0), integer_key("split.count", 0), integer_key("split.tensors.count", 1)]
    path.write_bytes(raw_file(split_keys, [tensor()]))
    assert read_gguf(path).files == (path,)


def test_missing_misplaced_and_foreign_parts_are_refused(tmp_path):
    first, second, third = write_file(tmp_path / "model.gguf", 6, tensors_per_part=2)
    sound = third.read_bytes()
    third.unlink()
    assert f"{third} is missing" in refusal(first)
    third.write_bytes(second.read_bytes())
    assert f"{third} is named as part 3 of 3, and holds part 2 of 3" in refusal(first)
    write_file(tmp_path / "other.gguf", 5, tensors_per_part=2)[2].rename(third)
    assert "parts of different models" in refusal(second)
    third.write_bytes(sound.replace(b"blk.5", b"blk.0"))
    assert f"{third} repeats the tensor blk.0.ffn_up.weight" in refusal(first)
    third.write_bytes(sound)
    write_file(tmp_path / "other.gguf", 6, tensors_per_part=3, small_first_shard=True)[0].rename(first)
    assert "declares 6 tensors, and its 3 parts hold 4" in refusal(third)


@pytest.mark.parametrize("suffixes", [(".part1of2", ".part2of2"), ("-split-a", "-split-b")])
def test_the_refusal_of_a_piece_gives_the_command_that_joins_it(tmp_path, suffixes):
    [path] = write_file(tmp_path / "it's a $model.gguf")
    data = path.read_bytes()
    path.unlink()
    pieces = [path.with_name(path.name + suffix) for suffix in suffixes]
    pieces[0].write_bytes(data[:300])
    pieces[1].write_bytes(data[300:])
    assert all(map(is_gguf, pieces))
    command = refusal(pieces[1]).rpartition(": ")[2]
    assert shlex.split(command)[0] == "cat"
    subprocess.run(command, shell=True, check=True, cwd=tmp_path)
    assert path.read_bytes() == data


def test_a_mutated_header_is_read_or_refused_in_bounded_memory(tmp_path):
    rng = random.Random(0)
    parts = write_file(tmp_path / "model.gguf", 4, tensors_per_part=2, prepare=add_every_kind_of_value)
    originals = {part: part.read_bytes() for part in parts}
    numbers = [0, 1, 2, 8, 9, 255, 65_535, 4_000_000, 2**31, 2**32 - 1, HUGE, 2**64 - 1]
    num_read = 0
    tracemalloc.start()
    try:
        for _ in range(500):
            part = rng.choice(parts)
            data = bytearray(originals[part])
            for _ in range(rng.randint(1, 3)):
                start, width = rng.randrange(len(data)), rng.choice([1, 4, 8])
                replacement = rng.choice([rng.randbytes(width), rng.choice(numbers).to_bytes(8, "little")[:width]])
                data[start : start + rng.choice([width, width, width, 0, 16])] = replacement
            part.write_bytes(data)
            try:
                tensors = read_gguf(rng.choice(parts)).tensors.values()
            except StartupError as error:
                assert str(tmp_path) in str(error)  # noqa: PT017
            else:
                num_read += 1
                assert all(found.offset + found.nbytes <= found.file.stat().st_size for found in tensors)
            part.write_bytes(originals[part])
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert 30 < num_read < 470

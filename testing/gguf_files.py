"""Writes small GGUF files that hold no real model, for the tests of their headers, names and downloads."""

import gguf
import numpy as np


def write_file(path, num_tensors=3, tensors_per_part=0, architecture="llama", prepare=lambda writer: None, **options):
    """Writes a file with the `gguf` package, or with `tensors_per_part` a split. Returns the paths of the parts."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part, **options)
    prepare(writer)
    for index in range(num_tensors):
        values = np.linspace(-1, index + 1, 128, dtype=np.float32).reshape(2, 64)
        q8_0 = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(f"blk.{index}.ffn_up.weight", gguf.quantize(values, q8_0), raw_dtype=q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    paths = writer.format_shard_names(path)
    writer.close()
    return paths

"""The compressed-tensors library decodes the test writers' tensors to the same weights as the loaders do."""

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme

from stored_formats import FORMATS

SHAPE = 160, 288
# Current releases of the library read neither a group index nor the old packing.
NAMES = [name for name in FORMATS if name.startswith("ct ") and "act-order" not in name and "old" not in name]


@pytest.mark.parametrize("name", NAMES)
def test_the_library_agrees(store, random, name):
    write, config = FORMATS[name]
    tensors, _ = write(SHAPE, random)
    declared = config["quantization_config"]
    # Given 16-bit scales, the library rounds the weights to 16 bits too.
    widened = {
        suffix: tensor.float() if tensor.dtype == torch.bfloat16 else tensor for suffix, tensor in tensors.items()
    }
    compressor = BaseCompressor.get_value_from_registry(declared["format"])
    theirs = compressor.decompress(widened, QuantizationScheme(**declared["config_groups"]["group_0"]))["weight"]
    ours = store(tensors, config, SHAPE).read().dequantize()
    torch.testing.assert_close(ours.to(theirs.dtype), theirs)

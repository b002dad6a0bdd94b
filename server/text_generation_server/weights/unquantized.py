"""The loader for unquantised weights."""

from text_generation_kernels.layouts import Dense, Shape
from text_generation_server.checkpoint.safetensors_headers import FLOATS
from text_generation_server.weights.loader import LayerFormat, WeightsLoader
from text_generation_server.weights.tensors import Tensors


class UnquantizedLoader(WeightsLoader):
    """The loader for a `weight` tensor in bfloat16, float16 or float32."""

    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> LayerFormat:
        name = f"{prefix}.weight"
        header = tensors.check(name, FLOATS, shape)
        return LayerFormat(header.dtype, aliases=(), tensors=(name,))

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Dense:
        return Dense(tensors.read(f"{prefix}.weight", rows, columns))

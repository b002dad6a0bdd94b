"""Plain 16- or 32-bit weights."""

from text_generation_kernels.layouts import Dense, Shape
from text_generation_server.weights.loader import WeightsLoader
from text_generation_server.weights.tensors import Tensors


class UnquantizedLoader(WeightsLoader):
    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Dense:
        return Dense(tensors.read(f"{prefix}.weight", shape, rows, columns))

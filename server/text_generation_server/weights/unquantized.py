"""Plain 16- or 32-bit weights."""

from text_generation_kernels.layouts import Dense, Shape
from text_generation_server.weights.loader import Format, WeightsLoader
from text_generation_server.weights.tensors import FLOATS, Tensors


class UnquantizedLoader(WeightsLoader):
    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> Format:
        return Format(tensors.check(f"{prefix}.weight", FLOATS, shape).dtype, (), (f"{prefix}.weight",))

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> Dense:
        return Dense(tensors.read(f"{prefix}.weight", rows, columns))

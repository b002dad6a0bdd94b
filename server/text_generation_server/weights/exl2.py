"""exl2: the transposed matrix with its inputs permuted, in groups that each have their own width."""

from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from text_generation_kernels.layouts import GroupedInteger, Shape, as_slice
from text_generation_server.system.errors import StartupError
from text_generation_server.weights.loader import Format, WeightsLoader
from text_generation_server.weights.packing import Packing, in_bands
from text_generation_server.weights.scales import Window, finite
from text_generation_server.weights.tensors import FLOATS, Tensors

_WIDTHS = (2, 3, 4, 5, 6, 8)
_SCALE_PACKING = Packing(4)
# Outputs are padded to a multiple of this.
_PADDING = 32


class _Group(NamedTuple):
    packing: Packing
    # Its first row of words, and its inputs' places in the stored order.
    first_word: int
    places: range


class Exl2Loader(WeightsLoader):
    def describe(self, tensors: Tensors, prefix: str, shape: Shape) -> Format:
        def length(suffix: str) -> int:
            return max([*tensors.header(f"{prefix}.{suffix}").shape[:1], 1])

        outputs, groups = shape[0] + -shape[0] % _PADDING, length("q_scale_max")
        tensors.check(f"{prefix}.q_weight", ["I32"], [length("q_weight"), outputs])
        tensors.check(f"{prefix}.q_invperm", ["I32"], shape[1:])
        tensors.check(f"{prefix}.q_scale_max", FLOATS, [groups])
        tensors.check(f"{prefix}.q_groups", ["I16"], [2 * groups])
        tensors.check(f"{prefix}.q_scale", ["I32"], [groups, _SCALE_PACKING.words(outputs)])
        names = tensors.present(prefix, ["q_weight", "q_invperm", "q_scale_max", "q_groups", "q_scale"])
        return Format("exl2", ("exl2",), names)

    def read(self, tensors: Tensors, prefix: str, shape: Shape, rows: range, columns: range) -> GroupedInteger:
        groups = _read_groups(tensors, prefix, shape[1])
        places = _read_places(tensors, f"{prefix}.q_invperm")[as_slice(columns)]
        group_of = torch.bucketize(places, torch.tensor([group.places.stop for group in groups]), right=True)
        window = Window.covering(torch.arange(rows.start, rows.stop), group_of)
        runs = _runs(groups[as_slice(window.groups)])

        def read_band(band: range) -> Tensor:
            parts = [
                packing.centre(packing.read_columns(tensors, f"{prefix}.q_weight", band, range(len(held)), first_word))
                for packing, first_word, held in runs
            ]
            return torch.cat(parts, dim=1).gather(1, (places - runs[0].places.start).expand(len(band), -1))

        steps = _SCALE_PACKING.read_rows(tensors, f"{prefix}.q_scale", window.groups, rows).T
        # The squares go up to 256, which bfloat16 holds exactly.
        scales = window.grid((steps + 1).bfloat16().square())
        largest = finite(f"{prefix}.q_scale_max", tensors.read(f"{prefix}.q_scale_max", window.groups))
        factors = scales.with_factors(window.grid(largest[None].float() / 256).values)
        return GroupedInteger(in_bands(rows, len(columns), torch.int8, read_band), scales, factors=factors)


def _read_places(tensors: Tensors, name: str) -> Tensor:
    """Where each input comes in the stored order."""
    places = tensors.read(name).long()
    if not torch.equal(places.sort().values, torch.arange(len(places))):
        raise StartupError(f"Tensor {name} is not a permutation of the {len(places)} inputs")
    return places


def _read_groups(tensors: Tensors, prefix: str, inputs: int) -> list[_Group]:
    name, words = f"{prefix}.q_groups", tensors.header(f"{prefix}.q_weight").shape[0]
    # Stored as signed, but meant as unsigned.
    widths, starts = (tensors.read(name).int() & 0xFFFF).view(-1, 2).T.tolist()
    if starts[0]:
        raise StartupError(f"Tensor {name} starts its first group at row {starts[0]} of q_weight, not at 0")
    groups, place = list[_Group](), 0
    for index, (bits, start, stop) in enumerate(zip(widths, starts, [*starts[1:], words], strict=True)):
        if bits not in _WIDTHS:
            raise StartupError(f"Tensor {name} gives group {index} a width of {bits} bits, which exl2 does not have")
        last = index == len(widths) - 1
        count, spare_bits = (inputs - place, 0) if last else divmod((stop - start) * 32, bits)
        if count <= 0 or spare_bits or Packing(bits).words(count) != stop - start:
            raise StartupError(
                f"Tensor {name} does not fit {words} rows of q_weight and {inputs} inputs, at group {index}"
            )
        groups.append(_Group(Packing(bits), start, range(place, place + count)))
        place += count
    return groups


def _runs(groups: list[_Group]) -> list[_Group]:
    """Groups end with a word, so neighbours of one width are one stream."""
    runs = (list(run) for _, run in groupby(groups, lambda group: group.packing))
    return [run[0]._replace(places=range(run[0].places.start, run[-1].places.stop)) for run in runs]

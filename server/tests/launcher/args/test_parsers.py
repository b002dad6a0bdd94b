"""The parsers of flag values."""

import pytest
import typer

from text_generation_server.launcher.args.parsers import parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("4096", 4096),
        ("512B", 512),
        ("64kB", 64_000),
        ("300MB", 300_000_000),
        ("40GiB", 40 << 30),
        ("2Ti", 2 << 40),
        ("1G", 10**9),
        (" 1.5 gib ", 3 << 29),
        # A float would round this one down.
        ("4.35GB", 4_350_000_000),
    ],
)
def test_a_size_has_decimal_or_binary_units(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GB", "-1GB", "1e9", "nan", "1iB", "1PB", "1,5GB", "10%", "１GB", "9" * 19])
def test_anything_else_is_refused_with_an_example(text):
    with pytest.raises(typer.BadParameter, match="is not a size, such as 300MB"):
        parse_size(text)

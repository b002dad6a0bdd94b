"""Reading a checkpoint's JSON files."""

import pytest

from text_generation_server.checkpoint.config import read_config

BYTE_ORDER_MARK = "\ufeff"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_is_honoured(tmp_path, encoding):
    (tmp_path / "config.json").write_text(BYTE_ORDER_MARK + '{"name": "海🌊"}', encoding=encoding)
    assert read_config(tmp_path) == {"name": "海🌊"}

"""Reads a range of bytes from a file on the Hub. huggingface_hub does that only for a safetensors header."""

from http import HTTPStatus

from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]


def fetch_range(url: str, token: str | bool | None, offset: int, count: int) -> bytes:
    # A range of a compressed response would count the compressed bytes.
    headers = {"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"}
    headers |= build_hf_headers(token=token)
    with get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
        hf_raise_for_status(response)
        # A mirror may ignore the range and send the whole file, so the transfer is dropped once it has gone far enough.
        start = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else offset
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) > start + count:
                break
    return bytes(data[start : start + count])

"""What a checkpoint's headers say about its tensors, before its weights have been downloaded."""

import re
from concurrent.futures import ThreadPoolExecutor

from text_generation_server.checkpoint.files import Checkpoint
from text_generation_server.checkpoint.hub import Download
from text_generation_server.checkpoint.safetensors_headers import Header, read_headers

_PARALLEL_FETCHES = 8
# These cover Hugging Face's names, DeepSeek's and GGUF's.
_ROUTED_EXPERT = re.compile(r"\.experts\.|_exps\.")
_LAYER = re.compile(r"(?:^|\.)(?:layers|blk)\.(\d{1,9})\.")


def safetensors_headers(checkpoint: Checkpoint, download: Download | None) -> dict[str, Header]:
    """Returns every tensor's header. Of the files that are not in the cache, only the headers are downloaded."""

    def headers_of(file_name: str) -> dict[str, Header]:
        file = checkpoint.folder / file_name
        if download is None or file.exists():
            return read_headers([file])
        tensors = download.repository.fetch_header(file_name, download.commit)
        return {name: Header(file, tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}

    threads = ThreadPoolExecutor(_PARALLEL_FETCHES)
    try:
        return {
            name: header for headers in threads.map(headers_of, checkpoint.weights) for name, header in headers.items()
        }
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def resident_file_bytes(checkpoint: Checkpoint, download: Download | None, num_layers: int) -> int:
    """Returns the stored size of what must be in memory: all but the routed experts and the MTP layers."""
    tensors = checkpoint.gguf.tensors if checkpoint.gguf else safetensors_headers(checkpoint, download)

    def may_stay_on_disk(name: str) -> bool:
        layer = _LAYER.search(name)
        is_mtp = name.startswith("mtp.") or (layer is not None and int(layer[1]) >= num_layers)
        return is_mtp or _ROUTED_EXPERT.search(name) is not None

    return sum(checkpoint.weights.values()) - sum(tensors[name].nbytes for name in tensors if may_stay_on_disk(name))

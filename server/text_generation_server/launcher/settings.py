"""What the flags ask for, checked against each other."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from text_generation_server.errors import StartupError
from text_generation_server.launcher.addresses import IpAddress


class Quantize(StrEnum):
    FP8 = "fp8"
    INT8 = "int8"
    INT4 = "int4"
    GPTQ = "gptq"
    AWQ = "awq"
    EXL2 = "exl2"
    MARLIN = "marlin"
    COMPRESSED_TENSORS = "compressed-tensors"
    MXFP8 = "mxfp8"
    MXFP4 = "mxfp4"
    NVFP4 = "nvfp4"

    @property
    def works_at_load(self) -> bool:
        """The others only name the format of a checkpoint that is quantised already."""
        return self in (Quantize.FP8, Quantize.INT8, Quantize.INT4)


class Dtype(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


class Backend(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    REFERENCE = "reference"


@dataclass(frozen=True, kw_only=True)
class Settings:
    model_id: str
    revision: str | None
    quantize: Quantize | None
    dtype: Dtype | None
    backend: Backend
    device: str | None
    host: IpAddress
    port: int
    max_input_tokens: int | None
    max_total_tokens: int | None
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int | None
    max_concurrent_requests: int
    speculate: int
    num_shard: int
    master_addr: str
    master_port: int | None
    shard_uds_path: Path | None

    def __post_init__(self) -> None:
        prompt, total, cache = self.max_input_tokens, self.max_total_tokens, self.max_batch_total_tokens
        if prompt and total and prompt >= total:
            raise StartupError(
                f"--max-input-tokens ({prompt}) must be below --max-total-tokens ({total}), to leave room for an answer"
            )
        if prompt and cache and prompt >= cache:
            raise StartupError(
                f"--max-input-tokens ({prompt}) must be below --max-batch-total-tokens ({cache}), the size of the cache"
            )
        if total and cache and total > cache:
            raise StartupError(
                f"--max-total-tokens ({total}) cannot exceed --max-batch-total-tokens ({cache}), the size of the cache"
            )
        if self.num_shard > 1 and self.master_port == self.port:
            raise StartupError(f"--port and --master-port are both {self.port}")
        if self.backend is Backend.CPU and self.device_type not in (None, "cpu"):
            raise StartupError(f"--backend cpu cannot run on --device {self.device}: use --backend reference")

    @property
    def device_type(self) -> str | None:
        return self.device.partition(":")[0] if self.device else None

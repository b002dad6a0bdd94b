"""The properties of a GPU that decide which kernel variants and tile sizes it gets."""

from typing import NamedTuple, Self

import triton

# TRITON_INTERPRET settles this when Triton is imported.
INTERPRETED: bool = triton.knobs.runtime.interpret


class Gpu(NamedTuple):
    """A GPU's architecture and resources. Tests make these up, to choose kernels for GPUs that are absent."""

    # Triton's name for the target: "cuda" with a compute capability such as 90, or "hip" with a name such as "gfx942".
    platform: str
    architecture: int | str
    # Streaming multiprocessors (SMs), or AMD's compute units.
    num_sms: int
    # The most shared memory that one program may use.
    shared_memory_bytes: int
    # True if it has tensor cores and conversions for E4M3. gfx942's FP8 is another encoding, and does not count.
    has_fp8: bool

    @classmethod
    def current(cls) -> Self:
        if INTERPRETED:
            # The interpreter gets an H100's kernels, but few SMs, since it runs programs one after another.
            return cls("cuda", 90, num_sms=2, shared_memory_bytes=227 << 10, has_fp8=True)
        driver = triton.runtime.driver.active
        target = driver.get_current_target()
        properties = driver.utils.get_device_properties(driver.get_current_device())
        return cls(
            platform=target.backend,
            architecture=target.arch,
            num_sms=properties["multiprocessor_count"],
            shared_memory_bytes=properties["max_shared_mem"],
            has_fp8=target.backend == "cuda" and target.arch >= 89,
        )

    @property
    def has_async_mma(self) -> bool:
        """True for Hopper's wgmma and Blackwell's tcgen05, which take 64 rows at a time straight from shared memory."""
        return isinstance(self.architecture, int) and 90 <= self.architecture < 120

    def num_stages(self, max_stages: int, stage_bytes: int, other_bytes: int = 0) -> int:
        """Returns the deepest pipeline for a loop's loads that fits in shared memory beside `other_bytes`."""
        num_buffers = (self.shared_memory_bytes - other_bytes) // stage_bytes
        # Only asynchronous MMA holds a buffer for the stage that computes.
        fitting_stages = num_buffers if self.has_async_mma else num_buffers + 1
        if self.platform != "cuda":
            max_stages = 2
        return max(1, min(max_stages, fitting_stages))

    def num_stages_for_indirect_loads(self, num_stages: int, num_lookups: int) -> int:
        """Returns the stages to ask for, so that a load behind a chain of `num_lookups` loads gets `num_stages`.

        On NVIDIA, Triton divides a loop's stages among the links of such a chain.
        """
        if self.platform != "cuda":
            return num_stages
        return (num_stages - 1) * (num_lookups + 1) + 1

"""RMS normalisation."""

from torch import Tensor

from text_generation_server.layers.builder import Builder


class RMSNorm:
    def __init__(self, build: Builder, prefix: str, size: int, eps: float) -> None:
        self._backend = build.backend
        self._gain = build.stored.get_vector(f"{prefix}.weight", size).to(build.backend.device)
        self._eps = eps

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """With a `residual`, adds `x` to it in place and normalises the sum."""
        return self._backend.rms_norm(x, self._gain, self._eps, residual)

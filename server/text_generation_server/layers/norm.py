"""Normalisation layers: RMSNorm, with or without a fused residual add, and LayerNorm."""

from torch import Tensor

from text_generation_server.layers.builder import Builder


class RMSNorm:
    """Root-mean-square normalisation: x / √(mean(x²) + eps) × weight."""

    def __init__(self, builder: Builder, prefix: str, size: int, eps: float) -> None:
        self._backend = builder.backend
        self._weight = builder.load_vector(f"{prefix}.weight", size)
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._backend.rms_norm(x, self._weight, self._eps)


class FusedAddRMSNorm:
    """RMSNorm fused with the residual add that comes before it in a pre-norm decoder."""

    def __init__(self, builder: Builder, prefix: str, size: int, eps: float) -> None:
        self._backend = builder.backend
        self._weight = builder.load_vector(f"{prefix}.weight", size)
        self._eps = eps

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns norm(x + residual) and x + residual. The sum overwrites `residual`.

        The first layer has no residual yet, so there `x` itself becomes the residual.
        """
        normed = self._backend.rms_norm(x, self._weight, self._eps, residual)
        return normed, x if residual is None else residual


class LayerNorm:
    """Layer normalisation: (x − mean(x)) / √(var(x) + eps) × weight + bias."""

    def __init__(self, builder: Builder, prefix: str, size: int, eps: float) -> None:
        self._backend = builder.backend
        self._weight = builder.load_vector(f"{prefix}.weight", size)
        self._bias = builder.load_vector(f"{prefix}.bias", size)
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._backend.layer_norm(x, self._weight, self._bias, self._eps)

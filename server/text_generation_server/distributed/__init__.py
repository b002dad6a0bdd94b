"""Tensor and expert parallelism over torch.distributed."""

"""Benthic: an inference server for the DeepSeek family."""

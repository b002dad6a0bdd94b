"""A shard's start-up: choosing the device, sizing the KV cache and warming up."""

"""The operating system: resources, GPUs, sockets, signals and logs. Nothing here imports torch."""

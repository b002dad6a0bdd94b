"""The layers that all models share. Formats, sharding and devices are settled when they are built."""

"""Weight layouts, the op interface and its back ends. Nothing here knows of models or checkpoints."""

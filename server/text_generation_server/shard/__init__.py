"""One rank of the model, behind the gRPC service of proto/shard.proto."""

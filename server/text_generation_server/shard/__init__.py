"""The shard: a process that runs one rank of the model, behind the gRPC service of proto/shard.proto."""

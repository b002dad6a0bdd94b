//! The messages and the client generated from `proto/shard.proto`.

tonic::include_proto!("benthic");

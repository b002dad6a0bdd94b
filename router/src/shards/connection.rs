//! The gRPC channel to one rank, over a Unix socket or TCP.

use std::env;

use anyhow::Result;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

use crate::protocol::shard_client::ShardClient;

/// The gRPC client of one rank.
pub type Client = ShardClient<InterceptedService<Channel, Credentials>>;

/// An interceptor that adds the launcher's bearer token to each call. The shards refuse a call without it.
#[derive(Clone)]
pub struct Credentials(Option<AsciiMetadataValue>);

impl Interceptor for Credentials {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(bearer) = &self.0 {
            request.metadata_mut().insert("authorization", bearer.clone());
        }
        Ok(request)
    }
}

pub async fn connect(address: &str) -> Result<Client> {
    let bearer = match env::var("BENTHIC_SHARD_TOKEN") {
        Ok(token) => Some(format!("Bearer {token}").parse()?),
        Err(_) => None,
    };
    let channel = Endpoint::from_shared(address.to_owned())?.connect().await?;
    // The prompt log-probabilities of a long chunk can exceed gRPC's default limit of 4 MiB.
    Ok(ShardClient::with_interceptor(channel, Credentials(bearer)).max_decoding_message_size(usize::MAX))
}

//! The gRPC channel to one rank, over a Unix socket or TCP.

use std::env;

use anyhow::Result;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

use crate::protocol::shard_client::ShardClient;

pub type Client = ShardClient<InterceptedService<Channel, Credentials>>;

/// The launcher's token, without which its shards answer nobody.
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
    let bearer = env::var("BENTHIC_SHARD_TOKEN").ok().map(|token| format!("Bearer {token}").parse()).transpose()?;
    let channel = Endpoint::from_shared(address.to_owned())?.connect().await?;
    // The scores of a long chunk can exceed gRPC's default of 4 MiB.
    Ok(ShardClient::with_interceptor(channel, Credentials(bearer)).max_decoding_message_size(usize::MAX))
}

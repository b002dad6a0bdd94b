//! All the ranks of one model, behind one gRPC conversation.

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::{Channel, Endpoint};

use super::Compiler;
use crate::protocol::shard_client::ShardClient;
use crate::protocol::{InfoReply, InfoRequest, StepReply, StepRequest};

pub struct Shards {
    clients: Vec<ShardClient<Channel>>,
    /// Unbounded, as the scheduler limits the steps in flight.
    requests: Vec<mpsc::UnboundedSender<StepRequest>>,
    /// Every rank's replies, with the rank. Each rank's end with an error.
    replies: SelectAll<BoxStream<'static, Result<(usize, StepReply)>>>,
}

impl Shards {
    /// Connects to the ranks, given in order, and returns what they can all serve.
    pub async fn connect(addresses: &[String]) -> Result<(Self, InfoReply)> {
        let mut shards = Self { clients: Vec::new(), requests: Vec::new(), replies: SelectAll::new() };
        let mut common: Option<InfoReply> = None;
        for (rank, address) in addresses.iter().enumerate() {
            let (client, info) = ask_info(address)
                .await
                .map_err(|error| anyhow!("cannot reach the shard at {address}: {}", error.root_cause()))?;
            ensure!(
                (info.rank as usize, info.world_size as usize) == (rank, addresses.len()),
                "the shard at {address} is rank {} of {}, but was listed as rank {rank} of {}",
                info.rank,
                info.world_size,
                addresses.len(),
            );
            ensure!(info.block_size > 0, "the shard at {address} reports blocks of no tokens");
            match &mut common {
                Some(common) => common.num_blocks = common.num_blocks.min(info.num_blocks),
                None => common = Some(info),
            }
            shards.open_step_call(rank, client.clone());
            shards.clients.push(client);
        }
        Ok((shards, common.context("no shard address was given")?))
    }

    pub fn compiler(&self) -> Compiler {
        Compiler::new(self.clients.clone())
    }

    fn open_step_call(&mut self, rank: usize, mut client: ShardClient<Channel>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        // Not awaited here: a server may hold back its headers until it has a first reply.
        let call = async move { client.step(UnboundedReceiverStream::new(receiver)).await };
        let replies = stream::once(call)
            .map_ok(tonic::Response::into_inner)
            .try_flatten()
            .map_ok(move |reply| (rank, reply))
            .map_err(move |status| anyhow!("lost shard {rank}: {}", status.message()))
            .chain(stream::iter([Err(anyhow!("shard {rank} stopped serving"))]));
        self.requests.push(sender);
        self.replies.push(replies.boxed());
    }

    pub fn send(&self, step: &StepRequest) {
        for rank in &self.requests {
            // If the call has ended, `receive` says why.
            let _ = rank.send(step.clone());
        }
    }

    /// Rank 0's next reply, or an error as soon as any rank is lost. Safe to cancel.
    pub async fn receive(&mut self) -> Result<StepReply> {
        loop {
            if let (0, reply) = self.replies.next().await.context("no shard is left")?? {
                return Ok(reply);
            }
        }
    }
}

async fn ask_info(address: &str) -> Result<(ShardClient<Channel>, InfoReply)> {
    let channel = Endpoint::from_shared(address.to_owned())?.connect().await?;
    // The scores of a long chunk can exceed gRPC's default of 4 MiB.
    let mut client = ShardClient::new(channel).max_decoding_message_size(usize::MAX);
    let info = client.info(InfoRequest {}).await?.into_inner();
    Ok((client, info))
}

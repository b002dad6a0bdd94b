//! All the ranks of one model, behind one gRPC conversation.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio::time::{self, Interval, MissedTickBehavior};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use super::Compiler;
use super::connection::{Client, connect};
use super::watchdog::{TICK, Watchdog};
use crate::health::{Health, ShardState};
use crate::protocol::{InfoReply, InfoRequest, StepReply, StepRequest};

/// The launcher has seen the shards listen, so only a firewall or a frozen one takes this long.
const CONNECT_TIME: Duration = Duration::from_secs(30);

/// A rank, and its reply to a step or else its sign of life.
type Heard = (usize, Option<StepReply>);

pub struct Shards {
    clients: Vec<Client>,
    /// Unbounded, as the scheduler limits the steps in flight.
    requests: Vec<mpsc::UnboundedSender<StepRequest>>,
    /// All that comes from the ranks. Each rank's replies end with an error.
    heard: SelectAll<BoxStream<'static, Result<Heard>>>,
    watchdog: Watchdog,
    ticks: Interval,
    health: Arc<Health>,
}

impl Drop for Shards {
    fn drop(&mut self) {
        self.health.report(ShardState::Lost);
    }
}

impl Shards {
    /// Connects to the ranks, given in order, and returns what they can all serve.
    pub async fn connect(addresses: &[String], step_timeout: Option<u32>) -> Result<(Self, InfoReply)> {
        let (clients, info) = meet(addresses).await?;
        // A step of a large model on a few cores takes minutes.
        let step_timeout = step_timeout.unwrap_or(if info.device_type == "cpu" { 600 } else { 120 });
        let (requests, heard) = clients.iter().cloned().enumerate().map(open_step_call).unzip();
        let mut ticks = time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let watchdog = Watchdog::new(clients.len(), step_timeout);
        Ok((Self { clients, requests, heard, watchdog, ticks, health: Arc::new(Health::new()) }, info))
    }

    pub fn compiler(&self) -> Compiler {
        Compiler(self.clients[0].clone())
    }

    /// It is kept up to date while `receive` is awaited.
    pub fn health(&self) -> Arc<Health> {
        self.health.clone()
    }

    pub fn send(&mut self, step: &StepRequest) {
        self.watchdog.step_sent();
        for rank in &self.requests {
            // If the call has ended, `receive` says why.
            let _ = rank.send(step.clone());
        }
    }

    /// Rank 0's next reply, or an error as soon as any rank is lost or given up. Safe to cancel.
    pub async fn receive(&mut self) -> Result<StepReply> {
        loop {
            tokio::select! {
                heard = self.heard.next() => {
                    let (rank, reply) = heard.context("no shard is left")??;
                    self.watchdog.heard_from(rank);
                    if let (0, Some(reply)) = (rank, reply) {
                        self.watchdog.step_answered();
                        return Ok(reply);
                    }
                }
                _ = self.ticks.tick() => self.check()?,
            }
        }
    }

    fn check(&mut self) -> Result<()> {
        self.health.report(self.watchdog.tick()?);
        for rank in self.watchdog.ranks_to_ask() {
            let mut client = self.clients[rank].clone();
            let answer = stream::once(async move { client.info(InfoRequest {}).await });
            self.heard.push(answer.map_ok(move |_| (rank, None)).map_err(move |status| lost(rank, &status)).boxed());
        }
        Ok(())
    }
}

async fn meet(addresses: &[String]) -> Result<(Vec<Client>, InfoReply)> {
    let mut clients = Vec::new();
    let mut common: Option<InfoReply> = None;
    for (rank, address) in addresses.iter().enumerate() {
        let (client, info) = time::timeout(CONNECT_TIME, ask_info(address))
            .await
            .unwrap_or_else(|_| Err(anyhow!("no answer in {CONNECT_TIME:?}")))
            .map_err(|error| anyhow!("cannot reach the shard at {address}: {}", error.root_cause()))?;
        ensure!(
            (info.rank as usize, info.world_size as usize) == (rank, addresses.len()),
            "the shard at {address} is rank {} of {}, but was listed as rank {rank} of {}",
            info.rank,
            info.world_size,
            addresses.len(),
        );
        ensure!(info.block_size > 0, "the shard at {address} reports blocks of no tokens");
        ensure!(
            info.window_blocks == 0 || info.num_sliding_window_blocks > info.window_blocks,
            "the shard at {address} has too few recent blocks for one sequence",
        );
        match &mut common {
            Some(common) => {
                common.num_blocks = common.num_blocks.min(info.num_blocks);
                common.num_sliding_window_blocks = common.num_sliding_window_blocks.min(info.num_sliding_window_blocks);
            }
            None => common = Some(info),
        }
        clients.push(client);
    }
    Ok((clients, common.context("no shard address was given")?))
}

async fn ask_info(address: &str) -> Result<(Client, InfoReply)> {
    let mut client = connect(address).await?;
    let info = client.info(InfoRequest {}).await?.into_inner();
    Ok((client, info))
}

fn open_step_call(
    (rank, mut client): (usize, Client),
) -> (mpsc::UnboundedSender<StepRequest>, BoxStream<'static, Result<Heard>>) {
    let (sender, receiver) = mpsc::unbounded_channel();
    // Not awaited here: a server may hold back its headers until it has a first reply.
    let call = async move { client.step(UnboundedReceiverStream::new(receiver)).await };
    let replies = stream::once(call)
        .map_ok(tonic::Response::into_inner)
        .try_flatten()
        .map_ok(move |reply| (rank, Some(reply)))
        .map_err(move |status| lost(rank, &status))
        .chain(stream::iter([Err(anyhow!("shard {rank} stopped serving"))]));
    (sender, replies.boxed())
}

fn lost(rank: usize, status: &Status) -> anyhow::Error {
    anyhow!("lost shard {rank}: {}", status.message())
}

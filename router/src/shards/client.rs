//! The sharded client: it sends each step to every rank, and returns rank 0's reply.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::time::{self, Interval, MissedTickBehavior};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use super::compiler::GrammarCompiler;
use super::connection::{Client, connect};
use super::expert_cache::ExpertCacheMetrics;
use super::watchdog::{TICK, Watchdog};
use crate::health::{Health, ShardState};
use crate::limits::flag_default;
use crate::protocol::{InfoReply, InfoRequest, StepReply, StepRequest};

/// The launcher has already seen the shards listen, so only a firewall or a frozen shard takes this long.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// The error for a weights file that changed while a rank was serving it. It holds the rank's message.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CheckpointChanged(String);

/// A message from one rank.
struct RankMessage {
    rank: usize,
    /// The reply to a step, or `None` if the message answers a ping.
    reply: Option<StepReply>,
}

type MessageStream = BoxStream<'static, Result<RankMessage>>;

/// The client of all the ranks of one model.
pub struct Shards {
    clients: Vec<Client>,
    /// The request stream of each rank's `Step` call. It can be unbounded, as the scheduler limits the steps in flight.
    step_senders: Vec<UnboundedSender<StepRequest>>,
    /// The messages of all ranks, merged. Each rank's stream of replies ends with an error.
    messages: SelectAll<MessageStream>,
    watchdog: Watchdog,
    ticks: Interval,
    health: Arc<Health>,
    expert_cache: ExpertCacheMetrics,
}

impl Drop for Shards {
    fn drop(&mut self) {
        self.health.report(ShardState::Lost);
    }
}

impl Shards {
    /// Connects to the ranks, whose addresses must be in rank order.
    ///
    /// Also returns rank 0's `Info`, with the smallest block counts and step size of any rank.
    pub async fn connect(addresses: &[String], step_timeout_secs: Option<u32>) -> Result<(Self, InfoReply)> {
        let (clients, info) = connect_all(addresses).await?;
        let watchdog = Watchdog::new(clients.len(), step_timeout_secs.unwrap_or(default_step_timeout_secs(&info)));
        let expert_cache = ExpertCacheMetrics::new(clients.len());
        let (step_senders, messages) =
            clients.iter().enumerate().map(|(rank, client)| open_step_call(rank, client.clone())).unzip();
        let mut ticks = time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok((
            Self { clients, step_senders, messages, watchdog, ticks, health: Arc::new(Health::new()), expert_cache },
            info,
        ))
    }

    pub fn grammar_compiler(&self) -> GrammarCompiler {
        GrammarCompiler(self.clients[0].clone())
    }

    /// The health state, which stays current only while `receive` is awaited.
    pub fn health(&self) -> Arc<Health> {
        self.health.clone()
    }

    pub fn send(&mut self, step: &StepRequest) {
        self.watchdog.on_step_sent();
        for sender in &self.step_senders {
            // If the call has ended, `receive` reports why.
            let _ = sender.send(step.clone());
        }
    }

    /// Returns rank 0's next reply, or an error as soon as any rank is lost or times out. It is cancel safe.
    pub async fn receive(&mut self) -> Result<StepReply> {
        loop {
            tokio::select! {
                message = self.messages.next() => {
                    let RankMessage { rank, reply } = message.context("no shard is left")??;
                    self.watchdog.on_message(rank);
                    let Some(reply) = reply else { continue };
                    if let Some(message) = reply.checkpoint_error {
                        return Err(CheckpointChanged(message).into());
                    }
                    if let Some(stats) = reply.expert_cache {
                        self.expert_cache.record(rank, stats);
                    }
                    // The other ranks' results are the same.
                    if rank == 0 {
                        self.watchdog.on_step_answered();
                        return Ok(reply);
                    }
                }
                _ = self.ticks.tick() => self.tick_watchdog()?,
            }
        }
    }

    /// Advances the watchdog, and pings the ranks that have gone silent with an `Info` call.
    fn tick_watchdog(&mut self) -> Result<()> {
        self.health.report(self.watchdog.tick()?);
        for rank in self.watchdog.ranks_to_ping() {
            let mut client = self.clients[rank].clone();
            let ping = async move {
                client.info(InfoRequest {}).await.map_err(|status| lost_shard_error(rank, &status))?;
                Ok(RankMessage { rank, reply: None })
            };
            self.messages.push(stream::once(ping).boxed());
        }
        Ok(())
    }
}

/// A step of a large model takes minutes on a few cores, and longer still if it reads every expert from a slow disk.
fn default_step_timeout_secs(info: &InfoReply) -> u32 {
    flag_default(if info.reads_experts_from_disk {
        "step_timeout_with_experts_on_disk"
    } else if info.device_type == "cpu" {
        "step_timeout_on_cpu"
    } else {
        "step_timeout_on_accelerator"
    })
}

/// Connects to each rank in turn, and validates what it reports.
async fn connect_all(addresses: &[String]) -> Result<(Vec<Client>, InfoReply)> {
    let mut clients = Vec::new();
    let mut merged_info: Option<InfoReply> = None;
    for (rank, address) in addresses.iter().enumerate() {
        let (client, info) = time::timeout(CONNECT_TIMEOUT, connect_and_get_info(address))
            .await
            .unwrap_or_else(|_| Err(anyhow!("no answer in {CONNECT_TIMEOUT:?}")))
            .map_err(|error| anyhow!("cannot reach the shard at {address}: {}", error.root_cause()))?;
        ensure!(
            info.rank as usize == rank && info.world_size as usize == addresses.len(),
            "the shard at {address} is rank {} of {}, but was listed as rank {rank} of {}",
            info.rank,
            info.world_size,
            addresses.len(),
        );
        ensure!(info.block_size > 0, "the shard at {address} reports blocks of no tokens");
        ensure!(info.max_step_tokens > 0, "the shard at {address} reports steps of no tokens");
        ensure!(
            info.window_blocks == 0 || info.num_sliding_window_blocks > info.window_blocks,
            "the shard at {address} has too few sliding-window blocks for one sequence",
        );
        match &mut merged_info {
            Some(merged) => {
                merged.num_blocks = merged.num_blocks.min(info.num_blocks);
                merged.num_sliding_window_blocks = merged.num_sliding_window_blocks.min(info.num_sliding_window_blocks);
                merged.max_step_tokens = merged.max_step_tokens.min(info.max_step_tokens);
                merged.reads_experts_from_disk |= info.reads_experts_from_disk;
            }
            None => merged_info = Some(info),
        }
        clients.push(client);
    }
    Ok((clients, merged_info.context("no shard address was given")?))
}

async fn connect_and_get_info(address: &str) -> Result<(Client, InfoReply)> {
    let mut client = connect(address).await?;
    let info = client.info(InfoRequest {}).await?.into_inner();
    Ok((client, info))
}

/// Opens a rank's streaming `Step` call, and returns its two directions.
fn open_step_call(rank: usize, mut client: Client) -> (UnboundedSender<StepRequest>, MessageStream) {
    let (sender, receiver) = mpsc::unbounded_channel();
    // The call is not awaited here, because a server may hold back its headers until it has a first reply.
    let call = async move { client.step(UnboundedReceiverStream::new(receiver)).await };
    let replies = stream::once(call)
        .map_ok(tonic::Response::into_inner)
        .try_flatten()
        .map_ok(move |reply| RankMessage { rank, reply: Some(reply) })
        .map_err(move |status| lost_shard_error(rank, &status))
        .chain(stream::iter([Err(anyhow!("shard {rank} stopped serving"))]));
    (sender, replies.boxed())
}

fn lost_shard_error(rank: usize, status: &Status) -> anyhow::Error {
    anyhow!("lost shard {rank}: {}", status.message())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn experts_on_disk_get_the_longest_step_timeout_on_any_device() {
        let timeout = |device_type: &str, reads_experts_from_disk| {
            let info = InfoReply { device_type: device_type.into(), reads_experts_from_disk, ..Default::default() };
            default_step_timeout_secs(&info)
        };
        assert!(timeout("cuda", false) < timeout("cpu", false));
        assert!(10 * timeout("cpu", false) <= timeout("cpu", true));
        assert_eq!(timeout("cuda", true), timeout("cpu", true));
    }
}

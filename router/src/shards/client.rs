//! The sharded client: it sends each step to every rank, and returns rank 0's reply and every KV connector's reports.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{Stream, StreamExt, TryStreamExt};
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::time::{self, Interval, MissedTickBehavior};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use super::compiler::GrammarCompiler;
use super::connection::{Client, connect};
use super::rank_metrics::RankMetrics;
use super::watchdog::{TICK, Watchdog};
use crate::health::{Health, ShardState};
use crate::limits::flag_default;
use crate::protocol::{ConnectorReport, InfoReply, InfoRequest, StepReply, StepRequest, WatchConnectorRequest};

/// The launcher has already seen the shards listen, so only a firewall or a frozen shard takes this long.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// The error for a weights file that changed while a rank was serving it. It holds the rank's message.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CheckpointChanged(String);

/// A message for the scheduler.
pub enum ShardMessage {
    Reply(StepReply),
    Report(ConnectorReport),
}

/// A message from one rank.
struct RankMessage {
    rank: usize,
    /// This is `None` in the answer to a ping.
    body: Option<ShardMessage>,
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
    metrics: RankMetrics,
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
        let metrics = RankMetrics::new(clients.len());
        let (step_senders, messages) =
            clients.iter().enumerate().map(|(rank, client)| open_step_call(rank, client.clone())).unzip();
        let mut ticks = time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok((Self { clients, step_senders, messages, watchdog, ticks, health: Arc::new(Health::new()), metrics }, info))
    }

    /// Subscribes to the ranks' KV connectors, and returns the first report of each. `receive` returns the later ones.
    pub async fn watch_connectors(&mut self) -> Result<Vec<ConnectorReport>> {
        let mut first_reports = Vec::new();
        for (rank, client) in self.clients.iter_mut().enumerate() {
            let lost = move |status| lost_shard_error(rank, &status);
            let subscribe = async {
                let mut reports = client.watch_connector(WatchConnectorRequest {}).await?.into_inner();
                Ok((reports.message().await?, reports))
            };
            let subscribed = time::timeout(CONNECT_TIMEOUT, subscribe).await;
            let (first, reports) =
                subscribed.with_context(|| format!("shard {rank} has not answered"))?.map_err(lost)?;
            let first = first.with_context(|| format!("shard {rank} stopped serving"))?;
            self.metrics.record_connector(rank, first.stats.unwrap_or_default());
            first_reports.push(first);
            self.messages.push(rank_messages(rank, reports.map_ok(ShardMessage::Report)));
        }
        Ok(first_reports)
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

    /// Returns the next message, or an error as soon as any rank is lost or times out. It is cancel safe.
    pub async fn receive(&mut self) -> Result<ShardMessage> {
        loop {
            tokio::select! {
                message = self.messages.next() => {
                    let RankMessage { rank, body } = message.context("no shard is left")??;
                    self.watchdog.on_message(rank);
                    if let Some(body) = body && self.record(rank, &body)? {
                        return Ok(body);
                    }
                }
                _ = self.ticks.tick() => self.tick_watchdog()?,
            }
        }
    }

    /// Records a rank's message, and returns whether the scheduler needs it.
    fn record(&mut self, rank: usize, message: &ShardMessage) -> Result<bool> {
        let reply = match message {
            ShardMessage::Reply(reply) => reply,
            ShardMessage::Report(report) => {
                self.metrics.record_connector(rank, report.stats.unwrap_or_default());
                return Ok(true);
            }
        };
        if let Some(message) = &reply.checkpoint_error {
            return Err(CheckpointChanged(message.clone()).into());
        }
        if let Some(stats) = reply.expert_cache {
            self.metrics.record_expert_cache(rank, stats);
        }
        // The other ranks' results are the same as rank 0's.
        if rank == 0 {
            self.watchdog.on_step_answered();
        }
        Ok(rank == 0)
    }

    /// Advances the watchdog, and pings the ranks that have gone silent with an `Info` call.
    fn tick_watchdog(&mut self) -> Result<()> {
        self.health.report(self.watchdog.tick()?);
        for rank in self.watchdog.ranks_to_ping() {
            let mut client = self.clients[rank].clone();
            let ping = async move {
                client.info(InfoRequest {}).await.map_err(|status| lost_shard_error(rank, &status))?;
                Ok(RankMessage { rank, body: None })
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
    let replies = stream::once(call).map_ok(tonic::Response::into_inner).try_flatten();
    (sender, rank_messages(rank, replies.map_ok(ShardMessage::Reply)))
}

/// Tags the messages of a call that should never end with their rank, and adds an error for its end.
fn rank_messages(
    rank: usize,
    call: impl Stream<Item = Result<ShardMessage, Status>> + Send + 'static,
) -> MessageStream {
    call.map_ok(move |body| RankMessage { rank, body: Some(body) })
        .map_err(move |status| lost_shard_error(rank, &status))
        .chain(stream::iter([Err(anyhow!("shard {rank} stopped serving"))]))
        .boxed()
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

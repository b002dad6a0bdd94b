//! The step loop: the one task that owns the scheduler. It sends steps to the shards, and delivers their results.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Instant;

use anyhow::Result;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::watch;

use super::queue::{Listener, RequestQueue, Submission};
use super::telemetry::{AnsweredStep, StepMetrics};
use crate::protocol::StepReply;
use crate::scheduler::{Config, Event, KvConnector, Scheduler, SequenceId};
use crate::shards::{CheckpointChanged, ShardMessage, Shards};

/// The clients' error when a weights file has changed. The file's path is for the operator, so only the log has it.
const CHECKPOINT_CHANGED: &str = "the model's files changed on disk or are damaged, and the server is stopping";

/// Returns a request queue and the future that serves it. The future ends only if a shard fails.
pub fn step_loop(
    config: Config,
    connector: Option<Box<dyn KvConnector>>,
    shards: Shards,
) -> (RequestQueue, impl Future<Output = Result<Infallible>>) {
    let is_idle = watch::Sender::new(true);
    let (queue, submissions) = RequestQueue::new(is_idle.subscribe());
    let step_loop = StepLoop {
        scheduler: Scheduler::new(config, connector),
        metrics: StepMetrics::new(config),
        shards,
        submissions,
        listeners: HashMap::new(),
        is_idle,
    };
    (queue, step_loop.run())
}

struct StepLoop {
    scheduler: Scheduler,
    metrics: StepMetrics,
    shards: Shards,
    /// This field must be dropped before `listeners`. A generation whose channel closes asks `RequestQueue::is_closed`
    /// to tell a lost shard from a full channel.
    submissions: UnboundedReceiver<Submission>,
    listeners: HashMap<SequenceId, Listener>,
    is_idle: watch::Sender<bool>,
}

impl StepLoop {
    async fn run(mut self) -> Result<Infallible> {
        loop {
            self.metrics.record_stats(self.scheduler.stats());
            self.is_idle.send_replace(self.scheduler.is_idle());
            let mut answered_step = None;
            tokio::select! {
                message = self.shards.receive() => match message.inspect_err(|error| self.on_shards_lost(error))? {
                    ShardMessage::Reply(reply) => answered_step = self.commit(reply)?,
                    ShardMessage::Report(report) => self.scheduler.update_connector(report),
                },
                Some(submission) = self.submissions.recv() => self.submit(submission),
            }
            while let Ok(submission) = self.submissions.try_recv() {
                self.submit(submission);
            }
            self.cancel_abandoned();
            self.send_steps();
            let delivery_start = Instant::now();
            self.deliver_events();
            if let Some(step) = answered_step {
                self.metrics.record_delivered(&step, delivery_start.elapsed());
            }
        }
    }

    /// Tells the clients the cause, if it is known. Otherwise their channels just close as the loop ends.
    fn on_shards_lost(&mut self, error: &anyhow::Error) {
        self.metrics.record_shards_lost();
        if error.is::<CheckpointChanged>() {
            for listener in self.listeners.values() {
                let _ = listener.events.try_send(Event::Failed(CHECKPOINT_CHANGED.into()));
            }
        }
    }

    /// Commits a reply to the scheduler. Returns the step's record, unless the step had no chunks.
    fn commit(&mut self, reply: StepReply) -> Result<Option<AnsweredStep>> {
        let Some(step) = self.metrics.record_answered(&reply) else {
            self.scheduler.commit(reply)?;
            return Ok(None);
        };
        for (result, &phase) in reply.results.iter().zip(&step.chunk_phases) {
            if let Some(Listener { spans: Some(spans), .. }) = self.listeners.get_mut(&result.sequence_id) {
                spans.add_step(phase, &step);
            }
        }
        self.scheduler.commit(reply)?;
        self.metrics.record_committed(&step);
        Ok(Some(step))
    }

    fn send_steps(&mut self) {
        loop {
            let planning_start = Instant::now();
            let Some(step) = self.scheduler.plan() else { return };
            self.shards.send(&step);
            self.metrics.record_sent(&step, planning_start.elapsed(), self.scheduler.stats().num_running);
        }
    }

    fn submit(&mut self, submission: Submission) {
        let ids = self.scheduler.submit(submission.request);
        self.listeners.extend(ids.zip(submission.listeners));
    }

    /// Cancels the sequences whose receivers were dropped.
    ///
    /// A dropped receiver need not wake the loop: while any sequence lives, a reply or a load's result is on its way.
    fn cancel_abandoned(&mut self) {
        for (id, _) in self.listeners.extract_if(|_, listener| listener.events.is_closed()) {
            self.scheduler.cancel(id);
        }
    }

    /// Sends each event to its listener, and cancels the sequences whose channels are full or closed.
    fn deliver_events(&mut self) {
        let mut undeliverable = Vec::new();
        for (id, event) in self.scheduler.drain_events() {
            let is_last = event.is_last();
            let is_delivered = self.listeners.get(&id).is_some_and(|listener| listener.events.try_send(event).is_ok());
            if is_last {
                self.listeners.remove(&id);
            } else if !is_delivered {
                self.listeners.remove(&id);
                undeliverable.push(id);
            }
        }
        for id in undeliverable {
            self.scheduler.cancel(id);
        }
    }
}

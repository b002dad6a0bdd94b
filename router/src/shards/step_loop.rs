//! The one task that owns the scheduler: it sends steps, and hands their results to requests.

use std::collections::HashMap;
use std::convert::Infallible;

use anyhow::Result;
use metrics::{gauge, histogram};
use tokio::sync::mpsc::{Receiver, Sender, UnboundedReceiver, UnboundedSender, channel, unbounded_channel};

use super::Shards;
use crate::limits::MAX_UNREAD_TOKENS;
use crate::monitoring;
use crate::protocol::StepReply;
use crate::scheduler::{Config, Event, Request, Scheduler, SequenceId};

type Submission = (Request, Sender<Event>);

/// The way in to the step loop.
#[derive(Clone)]
pub struct Queue(UnboundedSender<Submission>);

impl Queue {
    /// Dropping the receiver cancels the request. The channel closes without a last event if the
    /// shards are lost, or if it fills: a reader that stalls holds up nobody and holds little.
    pub fn submit(&self, request: Request) -> Receiver<Event> {
        let (sender, receiver) = channel(MAX_UNREAD_TOKENS);
        let _ = self.0.send((request, sender));
        receiver
    }

    pub fn is_served(&self) -> bool {
        !self.0.is_closed()
    }
}

/// Returns a queue and the future that serves it, which ends only if a shard fails.
pub fn step_loop(config: Config, shards: Shards) -> (Queue, impl Future<Output = Result<Infallible>>) {
    let (sender, submissions) = unbounded_channel();
    let state = StepLoop { scheduler: Scheduler::new(config), shards, submissions, listeners: HashMap::new() };
    (Queue(sender), state.run())
}

struct StepLoop {
    scheduler: Scheduler,
    shards: Shards,
    /// Dropped before the listeners, which tell a lost shard from a full channel by `is_served`.
    submissions: UnboundedReceiver<Submission>,
    listeners: HashMap<SequenceId, Sender<Event>>,
}

impl StepLoop {
    async fn run(mut self) -> Result<Infallible> {
        loop {
            tokio::select! {
                reply = self.shards.receive() => self.commit(reply?)?,
                Some(submission) = self.submissions.recv() => self.accept(submission),
            }
            while let Ok(submission) = self.submissions.try_recv() {
                self.accept(submission);
            }
            self.cancel_abandoned();
            while let Some(step) = self.scheduler.plan() {
                self.shards.send(&step);
            }
            self.deliver_events();
            gauge!(monitoring::QUEUE_SIZE).set(self.scheduler.waiting() as f64);
            gauge!(monitoring::BATCH_SIZE).set(self.scheduler.running() as f64);
        }
    }

    fn commit(&mut self, reply: StepReply) -> Result<()> {
        let skipped = histogram!(monitoring::SKIPPED_TOKENS);
        for drafts in reply.results.iter().filter_map(|result| result.sampled.len().checked_sub(1)) {
            skipped.record(drafts as f64);
        }
        Ok(self.scheduler.commit(reply)?)
    }

    fn accept(&mut self, (request, listener): Submission) {
        self.listeners.insert(self.scheduler.submit(request), listener);
    }

    /// No wake-up is needed for this: while any sequence lives, a reply is on its way.
    fn cancel_abandoned(&mut self) {
        for (id, _) in self.listeners.extract_if(|_, listener| listener.is_closed()) {
            self.scheduler.cancel(id);
        }
    }

    fn deliver_events(&mut self) {
        let mut unheard = Vec::new();
        for (id, event) in self.scheduler.drain_events() {
            let is_last = event.is_last();
            let is_heard = self.listeners.get(&id).is_some_and(|listener| listener.try_send(event).is_ok());
            if is_last || !is_heard {
                self.listeners.remove(&id);
                unheard.extend((!is_last).then_some(id));
            }
        }
        unheard.into_iter().for_each(|id| self.scheduler.cancel(id));
    }
}

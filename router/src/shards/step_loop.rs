//! The one task that owns the scheduler: it sends steps, and hands their results to requests.

use std::collections::HashMap;
use std::convert::Infallible;

use anyhow::Result;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::Shards;
use crate::scheduler::{Config, Event, Request, Scheduler, SequenceId};

type Submission = (Request, UnboundedSender<Event>);

/// The way in to the step loop.
pub struct Queue(UnboundedSender<Submission>);

impl Queue {
    /// Dropping or closing the receiver cancels the request. If the shards are lost, the channel
    /// closes without a last event.
    pub fn submit(&self, request: Request) -> UnboundedReceiver<Event> {
        // Unbounded, so that a slow reader holds up nobody. `max_new_tokens` limits the backlog.
        let (sender, receiver) = unbounded_channel();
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
    submissions: UnboundedReceiver<Submission>,
    listeners: HashMap<SequenceId, UnboundedSender<Event>>,
}

impl StepLoop {
    async fn run(mut self) -> Result<Infallible> {
        loop {
            tokio::select! {
                reply = self.shards.receive() => self.scheduler.commit(reply?)?,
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
        }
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
        for (id, event) in self.scheduler.drain_events() {
            let is_last = event.is_last();
            if let Some(listener) = self.listeners.get(&id) {
                // One that has just left is cancelled on the next turn.
                let _ = listener.send(event);
            }
            if is_last {
                self.listeners.remove(&id);
            }
        }
    }
}

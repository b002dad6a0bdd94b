//! The one task that owns the scheduler: it sends steps, and hands their results to requests.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Instant;

use anyhow::Result;
use opentelemetry::Context;
use tokio::sync::mpsc::{Receiver, Sender, UnboundedReceiver, UnboundedSender, channel, unbounded_channel};

use super::telemetry::{Recorder, ShardSpans, Step};
use crate::limits::MAX_UNREAD_TOKENS;
use crate::protocol::StepReply;
use crate::scheduler::{Config, Event, Request, Scheduler, SequenceId};
use crate::shards::Shards;

/// A request, and a listener for each of its choices.
type Submission = (Request, Vec<Listener>);

struct Listener {
    events: Sender<Event>,
    spans: Option<ShardSpans>,
}

/// The way in to the step loop.
#[derive(Clone)]
pub struct Queue(UnboundedSender<Submission>);

impl Queue {
    /// Takes a trace for each of `Request::choices`, and returns a receiver for each.
    ///
    /// Dropping a receiver cancels its choice. A channel closes without a last event if the
    /// shards are lost, or if it fills: a reader that stalls holds up nobody and holds little.
    pub fn submit(&self, request: Request, traces: &[Context]) -> Vec<Receiver<Event>> {
        let listen = |trace| {
            let (sender, receiver) = channel(MAX_UNREAD_TOKENS);
            (Listener { events: sender, spans: ShardSpans::under(trace) }, receiver)
        };
        let (listeners, receivers) = traces.iter().map(listen).unzip();
        let _ = self.0.send((request, listeners));
        receivers
    }

    pub fn is_served(&self) -> bool {
        !self.0.is_closed()
    }

    pub async fn no_longer_served(&self) {
        self.0.closed().await;
    }
}

/// Returns a queue and the future that serves it, which ends only if a shard fails.
pub fn step_loop(config: Config, shards: Shards) -> (Queue, impl Future<Output = Result<Infallible>>) {
    let (sender, submissions) = unbounded_channel();
    let (scheduler, recorder) = (Scheduler::new(config), Recorder::new(config));
    let state = StepLoop { scheduler, recorder, shards, submissions, listeners: HashMap::new() };
    (Queue(sender), state.run())
}

struct StepLoop {
    scheduler: Scheduler,
    recorder: Recorder,
    shards: Shards,
    /// Dropped before the listeners, which tell a lost shard from a full channel by `is_served`.
    submissions: UnboundedReceiver<Submission>,
    listeners: HashMap<SequenceId, Listener>,
}

impl StepLoop {
    async fn run(mut self) -> Result<Infallible> {
        loop {
            self.recorder.load(self.scheduler.load());
            let mut answered = None;
            tokio::select! {
                reply = self.shards.receive() => {
                    let reply = reply.inspect_err(|_| self.recorder.shards_lost())?;
                    answered = self.commit(reply)?;
                }
                Some(submission) = self.submissions.recv() => self.accept(submission),
            }
            while let Ok(submission) = self.submissions.try_recv() {
                self.accept(submission);
            }
            self.cancel_abandoned();
            self.send_steps();
            let delivering = Instant::now();
            self.deliver_events();
            if let Some(step) = answered {
                self.recorder.delivered(&step, delivering.elapsed());
            }
        }
    }

    fn commit(&mut self, reply: StepReply) -> Result<Option<Step>> {
        let Some(step) = self.recorder.answered(&reply) else {
            return Ok(self.scheduler.commit(reply).map(|()| None)?);
        };
        for (result, method) in reply.results.iter().zip(&step.chunks) {
            if let Some(Listener { spans: Some(spans), .. }) = self.listeners.get_mut(&result.sequence_id) {
                spans.add(method, &step);
            }
        }
        self.scheduler.commit(reply)?;
        self.recorder.committed(&step);
        Ok(Some(step))
    }

    fn send_steps(&mut self) {
        while let (planning, Some(step)) = (Instant::now(), self.scheduler.plan()) {
            self.shards.send(&step);
            self.recorder.sent(&step, planning.elapsed(), self.scheduler.load().running);
        }
    }

    fn accept(&mut self, (request, listeners): Submission) {
        self.listeners.extend(self.scheduler.submit(request).zip(listeners));
    }

    /// No wake-up is needed for this: while any sequence lives, a reply is on its way.
    fn cancel_abandoned(&mut self) {
        for (id, _) in self.listeners.extract_if(|_, listener| listener.events.is_closed()) {
            self.scheduler.cancel(id);
        }
    }

    fn deliver_events(&mut self) {
        let mut unheard = Vec::new();
        for (id, event) in self.scheduler.drain_events() {
            let is_last = event.is_last();
            let is_heard = self.listeners.get(&id).is_some_and(|listener| listener.events.try_send(event).is_ok());
            if is_last || !is_heard {
                self.listeners.remove(&id);
                unheard.extend((!is_last).then_some(id));
            }
        }
        unheard.into_iter().for_each(|id| self.scheduler.cancel(id));
    }
}

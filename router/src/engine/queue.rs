//! The request queue: the channel from the HTTP handlers to the step loop.

use opentelemetry::Context;
use tokio::sync::mpsc::{self, Receiver, Sender, UnboundedReceiver, UnboundedSender};
use tokio::sync::watch;

use super::telemetry::ShardSpans;
use crate::limits::MAX_UNREAD_TOKENS;
use crate::scheduler::{Event, Request};

/// A request on its way to the step loop, with a listener for each of its choices.
pub(super) struct Submission {
    pub request: Request,
    pub listeners: Vec<Listener>,
}

/// The destination of one sequence's events and trace spans.
pub(super) struct Listener {
    pub events: Sender<Event>,
    pub spans: Option<ShardSpans>,
}

/// A handle that submits requests to the step loop.
#[derive(Clone)]
pub struct RequestQueue {
    submissions: UnboundedSender<Submission>,
    is_idle: watch::Receiver<bool>,
}

impl RequestQueue {
    /// Returns the queue, and the end that the step loop reads. `is_idle` follows `Scheduler::is_idle`.
    pub(super) fn new(is_idle: watch::Receiver<bool>) -> (Self, UnboundedReceiver<Submission>) {
        let (submissions, receiver) = mpsc::unbounded_channel();
        (Self { submissions, is_idle }, receiver)
    }

    /// Submits a request. It takes a trace context for each of `Request::choices`, and returns a receiver for each.
    ///
    /// Dropping a receiver cancels its choice. A channel closes without a last event if the shards are lost, or if it
    /// fills up. So a client that stops reading delays nobody and holds little memory.
    pub fn submit(&self, request: Request, traces: &[Context]) -> Vec<Receiver<Event>> {
        let mut listeners = Vec::new();
        let mut receivers = Vec::new();
        for trace in traces {
            let (sender, receiver) = mpsc::channel(MAX_UNREAD_TOKENS);
            listeners.push(Listener { events: sender, spans: ShardSpans::child_of(trace) });
            receivers.push(receiver);
        }
        // If the step loop has ended, the listeners are dropped here, which closes the receivers.
        let _ = self.submissions.send(Submission { request, listeners });
        receivers
    }

    /// True once the step loop has ended.
    pub fn is_closed(&self) -> bool {
        self.submissions.is_closed()
    }

    /// Waits until the step loop has ended.
    pub async fn closed(&self) {
        self.submissions.closed().await;
    }

    /// Waits until the shards have heard of every sequence's end, or the step loop has ended.
    pub async fn idle(mut self) {
        let _ = self.is_idle.wait_for(|&is_idle| is_idle).await;
    }
}

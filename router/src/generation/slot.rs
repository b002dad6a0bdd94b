//! A request's concurrency slot, and the label that identifies it in the log.

use std::sync::Arc;
use std::time::Instant;

use opentelemetry::Context;
use tokio::sync::OwnedSemaphorePermit;

/// The fields that identify a request in the log.
#[derive(Clone)]
pub struct RequestLabel {
    pub id: Arc<str>,
    pub route: Arc<str>,
}

/// A request's share of `--max-concurrent-requests`. It is held until the request's last generation ends.
pub struct RequestSlot {
    pub(super) permit: OwnedSemaphorePermit,
    pub label: RequestLabel,
    pub arrived: Instant,
    /// The request's trace context. Holding it keeps the request's span open.
    pub(super) trace: Context,
}

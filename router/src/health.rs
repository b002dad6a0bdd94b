//! The state behind the liveness and readiness probes. A probe never waits for a shard, so it answers under any load.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// The step loop reports every second, busy or idle. With no report for this long, the shards count as lost.
const STALE_AFTER: Duration = Duration::from_secs(15);

/// The state of the shards, as the watchdog judges it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ShardState {
    Answering,
    /// A rank has been silent for some seconds, but has not timed out yet.
    Unresponsive,
    Lost,
}

/// The server's health, which the step loop writes and the probes read.
pub struct Health {
    last_report: Mutex<(ShardState, Instant)>,
    is_draining: AtomicBool,
}

impl Health {
    pub fn new() -> Self {
        Self { last_report: Mutex::new((ShardState::Answering, Instant::now())), is_draining: AtomicBool::new(false) }
    }

    pub fn report(&self, state: ShardState) {
        *self.last_report.lock().unwrap_or_else(PoisonError::into_inner) = (state, Instant::now());
    }

    pub fn begin_drain(&self) {
        self.is_draining.store(true, Ordering::Relaxed);
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Relaxed)
    }

    /// The liveness probe. It fails once only a restart can help.
    pub fn is_live(&self) -> bool {
        !matches!(self.shard_state(), ShardState::Lost)
    }

    /// The readiness probe. A full queue does not fail it, since that would overload the other replicas in turn.
    pub fn is_ready(&self) -> bool {
        matches!(self.shard_state(), ShardState::Answering) && !self.is_draining()
    }

    fn shard_state(&self) -> ShardState {
        let (state, reported_at) = *self.last_report.lock().unwrap_or_else(PoisonError::into_inner);
        if reported_at.elapsed() < STALE_AFTER { state } else { ShardState::Lost }
    }
}

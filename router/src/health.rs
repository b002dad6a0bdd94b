//! What the probes report. They read recent state and never wait, so they answer at once under any load.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// The step loop reports every second, busy or idle.
const STALE_AFTER: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ShardState {
    Answering,
    /// Not heard from for some seconds, but not yet given up.
    Quiet,
    Lost,
}

pub struct Health {
    report: Mutex<(ShardState, Instant)>,
    is_draining: AtomicBool,
}

impl Health {
    pub fn new() -> Self {
        Self { report: Mutex::new((ShardState::Answering, Instant::now())), is_draining: AtomicBool::new(false) }
    }

    pub fn report(&self, shards: ShardState) {
        *self.report.lock().unwrap_or_else(PoisonError::into_inner) = (shards, Instant::now());
    }

    pub fn begin_drain(&self) {
        self.is_draining.store(true, Ordering::Relaxed);
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Relaxed)
    }

    /// False once only a restart can help.
    pub fn is_live(&self) -> bool {
        !matches!(self.shards(), ShardState::Lost)
    }

    /// Whether to send requests here. A full queue does not count: that would overload the other replicas in turn.
    pub fn is_ready(&self) -> bool {
        matches!(self.shards(), ShardState::Answering) && !self.is_draining()
    }

    fn shards(&self) -> ShardState {
        let (shards, reported) = *self.report.lock().unwrap_or_else(PoisonError::into_inner);
        if reported.elapsed() < STALE_AFTER { shards } else { ShardState::Lost }
    }
}

//! The validation workers: blocking threads on which requests are parsed, rendered and tokenised, so that this work
//! cannot stall running streams.

use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio::task::{self, JoinError};

use crate::limits::RequestLimits;

/// A larger body than this may take long to parse and tokenise.
const LARGE_BODY_BYTES: usize = 32 * 1024;

/// A limit of `--validation-workers` jobs at a time on tokio's blocking threads.
pub struct ValidationWorkers {
    all: Arc<Semaphore>,
    /// Permits for large bodies. There is one fewer than there are workers, unless there is only one worker, so that
    /// small bodies never queue behind large ones.
    for_large: Arc<Semaphore>,
}

impl ValidationWorkers {
    pub fn new(request_limits: &RequestLimits) -> Self {
        let num_workers = request_limits.validation_workers;
        let num_for_large = (num_workers - 1).max(1);
        Self { all: Arc::new(Semaphore::new(num_workers)), for_large: Arc::new(Semaphore::new(num_for_large)) }
    }

    /// Waits for a worker, and runs `job` on it.
    pub async fn run<T: Send + 'static>(
        &self,
        body_bytes: usize,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        let large_permit =
            if body_bytes > LARGE_BODY_BYTES { Some(self.for_large.clone().acquire_owned().await) } else { None };
        let permit = self.all.clone().acquire_owned().await;
        task::spawn_blocking(move || {
            // The job holds the permits, because it runs on even if the client disconnects.
            let _permits = (large_permit, permit);
            job()
        })
        .await
    }
}

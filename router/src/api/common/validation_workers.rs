//! The threads on which requests are parsed, rendered and tokenised, where they cannot stall running streams.

use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio::task::{self, JoinError};

use crate::limits::RequestLimits;

/// A body of more bytes may take long to parse and tokenise.
const LARGE_BYTES: usize = 32 * 1024;

pub struct Workers {
    all: Arc<Semaphore>,
    /// Large bodies leave a worker free if there are several, so that small ones never queue behind them.
    for_large: Arc<Semaphore>,
}

impl Workers {
    pub fn new(caps: &RequestLimits) -> Self {
        let [all, for_large] = [caps.validation_workers, (caps.validation_workers - 1).max(1)];
        Self { all: Arc::new(Semaphore::new(all)), for_large: Arc::new(Semaphore::new(for_large)) }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        body_bytes: usize,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        let large = if body_bytes > LARGE_BYTES { Some(self.for_large.clone().acquire_owned().await) } else { None };
        let any = self.all.clone().acquire_owned().await;
        task::spawn_blocking(move || {
            // Held here, as the work goes on even if the client leaves.
            let _permits = (large, any);
            job()
        })
        .await
    }
}

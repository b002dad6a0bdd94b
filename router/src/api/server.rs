//! What the routes share, and the way from a body to running generations.

use std::sync::Arc;

use metrics::counter;
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::sync::Semaphore;

use super::Info;
use super::body::Body;
use super::error::ApiError;
use crate::args::Caps;
use crate::chat::Chat;
use crate::generation::{Generation, Generator, Plan};
use crate::health::Health;
use crate::monitoring;

pub struct Server {
    pub(super) generator: Generator,
    pub(super) chat: Chat,
    pub(super) caps: Caps,
    pub(super) info: Info,
    pub(super) metrics: PrometheusHandle,
    pub(super) health: Arc<Health>,
    workers: Arc<Semaphore>,
    /// Large bodies leave a worker free if there are several, so that small ones never queue behind them.
    large_workers: Arc<Semaphore>,
}

impl Server {
    pub fn new(
        generator: Generator,
        chat: Chat,
        caps: Caps,
        info: Info,
        metrics: PrometheusHandle,
        health: Arc<Health>,
    ) -> Self {
        let workers = Arc::new(Semaphore::new(caps.validation_workers));
        let large_workers = Arc::new(Semaphore::new((caps.validation_workers - 1).max(1)));
        Self { generator, chat, caps, info, metrics, health, workers, large_workers }
    }

    /// Runs `job` where it cannot stall running streams.
    pub(super) async fn work<T: Send + 'static>(
        self: &Arc<Self>,
        body: Body,
        job: impl FnOnce(&Self, &Body) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let large_worker = if body.is_large { Some(self.large_workers.clone().acquire_owned().await) } else { None };
        let worker = self.workers.clone().acquire_owned().await;
        let server = self.clone();
        tokio::task::spawn_blocking(move || {
            // Held here, as the work goes on even if the client leaves.
            let _permits = (large_worker, worker);
            job(&server, &body)
        })
        .await?
    }

    /// Takes a slot for a request, and starts what `prepare` plans. `T` is for presenting the answer.
    pub(super) async fn admit<T: Send + 'static>(
        self: &Arc<Self>,
        body: Body,
        prepare: impl FnOnce(&Self, &Body) -> Result<(Plan, T), ApiError> + Send + 'static,
    ) -> Result<(Vec<Generation>, T), ApiError> {
        counter!(monitoring::REQUESTS).increment(1);
        let started = async {
            let slot = self.generator.reserve()?;
            let (plan, presenter) = self.work(body, prepare).await?;
            Ok((self.generator.start(slot, plan).await?, presenter))
        };
        started.await.inspect_err(|error: &ApiError| error.kind.failure().count())
    }
}

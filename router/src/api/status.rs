//! `/health` and `/info`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::json;

use super::{Server, VALIDATION_WORKERS};
use crate::limits::{self, TokenLimits};
use crate::protocol::InfoReply;
use crate::scheduler;

#[derive(Serialize)]
pub struct Info {
    pub(super) model_id: String,
    model_sha: Option<String>,
    model_pipeline_tag: Option<&'static str>,
    max_concurrent_requests: usize,
    max_best_of: usize,
    max_stop_sequences: usize,
    pub(super) max_input_tokens: usize,
    max_total_tokens: usize,
    validation_workers: usize,
    max_client_batch_size: usize,
    /// Clients recognise TGI by this.
    router: &'static str,
    pub(super) version: &'static str,
    sha: Option<&'static str>,
    docker_label: Option<&'static str>,

    // The rest are not in TGI's.
    pub(super) backend: String,
    pub(super) device_type: String,
    dtype: String,
    quantize: Option<String>,
    pub(super) num_shard: u32,
    max_batch_prefill_tokens: usize,
    max_batch_total_tokens: usize,
    speculate: usize,
}

impl Info {
    pub fn new(
        model_id: String,
        model_sha: Option<String>,
        shard: InfoReply,
        limits: TokenLimits,
        scheduling: scheduler::Config,
        max_concurrent_requests: usize,
    ) -> Self {
        Self {
            model_id,
            model_sha,
            model_pipeline_tag: Some("text-generation"),
            max_concurrent_requests,
            max_best_of: 1,
            max_stop_sequences: limits::MAX_STOP_SEQUENCES,
            max_input_tokens: limits.input,
            max_total_tokens: limits.total,
            validation_workers: VALIDATION_WORKERS,
            max_client_batch_size: limits::MAX_PROMPTS,
            router: env!("CARGO_PKG_NAME"),
            version: env!("CARGO_PKG_VERSION"),
            sha: None,
            docker_label: None,
            max_batch_prefill_tokens: scheduling.step_budget,
            max_batch_total_tokens: limits::cache_tokens(&shard),
            speculate: scheduling.max_drafts,
            backend: shard.backend,
            device_type: shard.device_type,
            dtype: shard.dtype,
            quantize: shard.quantization,
            num_shard: shard.world_size,
        }
    }
}

pub async fn info(State(server): State<Arc<Server>>) -> Response {
    Json(&server.info).into_response()
}

/// Never waits on the shards, so it answers at once under any load.
pub async fn health(State(server): State<Arc<Server>>) -> Response {
    if server.generator.is_healthy() {
        return StatusCode::OK.into_response();
    }
    let body = json!({"error": "unhealthy", "error_type": "healthcheck"});
    (StatusCode::SERVICE_UNAVAILABLE, Json(body)).into_response()
}

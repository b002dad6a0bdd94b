//! `/health`, `/info` and `/metrics`.

use std::env;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use super::common::error::ApiError;
use super::common::server::Server;
use super::openapi::Document;
use crate::args::ServeArgs;
use crate::limits::{self, MAX_MODEL_BYTES, RequestLimits, TokenLimits};
use crate::protocol::InfoReply;

#[derive(Serialize, ToSchema)]
pub struct Info {
    model_id: String,
    model_sha: Option<String>,
    model_pipeline_tag: Option<&'static str>,
    max_concurrent_requests: usize,
    max_best_of: usize,
    max_stop_sequences: usize,
    pub max_input_tokens: usize,
    max_total_tokens: usize,
    validation_workers: usize,
    max_client_batch_size: usize,
    /// Clients recognise TGI by this.
    router: &'static str,
    pub version: &'static str,
    sha: Option<&'static str>,
    docker_label: Option<&'static str>,

    // The rest are not in TGI's.
    pub served_model_name: String,
    pub backend: String,
    device_type: String,
    dtype: String,
    quantize: Option<String>,
    num_shard: u32,
    max_batch_prefill_tokens: usize,
    max_batch_total_tokens: usize,
    speculate: usize,
    #[serde(skip)]
    pub compute_type: String,
}

impl Info {
    pub fn new(args: &ServeArgs, caps: &RequestLimits, shard: InfoReply, limits: TokenLimits) -> Self {
        Self {
            model_id: args.model_id.clone(),
            model_sha: args.model_sha.clone(),
            model_pipeline_tag: Some("text-generation"),
            max_concurrent_requests: args.max_concurrent_requests,
            max_best_of: caps.max_best_of,
            max_stop_sequences: caps.max_stop_sequences,
            max_input_tokens: limits.input,
            max_total_tokens: limits.total,
            validation_workers: caps.validation_workers,
            max_client_batch_size: caps.max_client_batch_size,
            router: env!("CARGO_PKG_NAME"),
            version: env!("CARGO_PKG_VERSION"),
            sha: None,
            docker_label: None,
            served_model_name: args.served_model_name.as_ref().unwrap_or(&args.model_id).clone(),
            compute_type: env::var("COMPUTE_TYPE")
                .unwrap_or_else(|_| format!("{}-{}", shard.world_size, shard.device_type)),
            max_batch_prefill_tokens: args.max_batch_prefill_tokens,
            max_batch_total_tokens: limits::cache_tokens(&shard),
            speculate: args.speculate,
            backend: shard.backend,
            device_type: shard.device_type,
            dtype: shard.dtype,
            quantize: shard.quantization,
            num_shard: shard.world_size,
        }
    }

    /// Any name is accepted, but the reply names the model that gave it.
    pub fn response_model_name(&self, requested: Option<String>) -> Result<String, ApiError> {
        if requested.is_some_and(|name| name.len() > MAX_MODEL_BYTES) {
            return Err(ApiError::invalid("model", format_args!("must be at most {MAX_MODEL_BYTES} bytes long")));
        }
        Ok(self.served_model_name.clone())
    }
}

pub async fn info(State(server): State<Arc<Server>>) -> Response {
    Json(&server.info).into_response()
}

pub async fn live(State(server): State<Arc<Server>>) -> Response {
    health_response(server.health.is_live())
}

pub async fn ready(State(server): State<Arc<Server>>) -> Response {
    health_response(server.health.is_ready())
}

fn health_response(is_healthy: bool) -> Response {
    if is_healthy {
        return StatusCode::OK.into_response();
    }
    let body = json!({"error": "unhealthy", "error_type": "healthcheck"});
    (StatusCode::SERVICE_UNAVAILABLE, Json(body)).into_response()
}

pub async fn metrics(State(server): State<Arc<Server>>) -> Response {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], server.metrics.render()).into_response()
}

pub fn describe(document: &mut Document) {
    for path in ["/health", "/health/ready", "/ping", "/"] {
        document.get(path, "Readiness: 200 while requests should be sent here, and otherwise 503");
    }
    document.get("/health/live", "Liveness: 503 once only a restart can help");
    document.get("/info", "Describe the model, the back end and the limits").response::<Info>();
    document.get("/metrics", "Prometheus metrics").media_response("text/plain", json!({"type": "string"}));
}

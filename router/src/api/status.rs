//! The status routes: health checks, `/info` and `/metrics`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;

use super::common::info::Info;
use super::common::openapi_builder::Document;
use super::common::server::Server;
use crate::monitoring;

pub async fn info(State(server): State<Arc<Server>>) -> Response {
    Json(&server.info).into_response()
}

/// The liveness probe, which fails only when a restart is needed.
pub async fn live(State(server): State<Arc<Server>>) -> Response {
    health_response(server.health.is_live())
}

/// The readiness probe, which fails while requests should go to another replica.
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
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], monitoring::render(&server.metrics))
        .into_response()
}

pub fn describe(document: &mut Document) {
    for path in ["/health", "/health/ready", "/ping", "/"] {
        document.get(path, "Readiness: 200 while requests should be sent here, and otherwise 503");
    }
    document.get("/health/live", "Liveness: 503 once only a restart can help");
    document.get("/info", "Describe the model, the back end and the limits").response::<Info>();
    document.get("/metrics", "Prometheus metrics").media_response("text/plain", json!({"type": "string"}));
}

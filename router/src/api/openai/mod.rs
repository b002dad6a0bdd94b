//! OpenAI's routes, under `/v1`.

mod answer;
mod chat;
mod completions;
mod echo;
mod error;
mod messages;
mod parameters;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};

pub use self::error::OpenAiError;
use super::Server;
use super::body::ReadBody;

pub async fn chat_completions(
    State(server): State<Arc<Server>>,
    ReadBody(body, _): ReadBody<OpenAiError>,
) -> Result<Response, OpenAiError> {
    let answer = server.admit(body, chat::start).await?;
    Ok(answer.respond().await?)
}

pub async fn completions(
    State(server): State<Arc<Server>>,
    ReadBody(body, _): ReadBody<OpenAiError>,
) -> Result<Response, OpenAiError> {
    let answer = server.admit(body, completions::start).await?;
    Ok(answer.respond().await?)
}

pub async fn models(State(server): State<Arc<Server>>) -> Json<Value> {
    let id = &server.info.model_id;
    let model = json!({"id": id, "object": "model", "created": 0, "owned_by": id});
    Json(json!({"object": "list", "data": [model]}))
}

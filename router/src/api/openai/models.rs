//! `/v1/models`, which lists the one served model.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::common::openapi_builder::Document;
use crate::api::common::server::Server;

// The union of OpenAI's `Model`, vLLM's `ModelCard` and Anthropic's `ModelInfo`, since their clients share the path.
#[derive(Serialize, ToSchema)]
pub struct Model {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: String,
    /// The most tokens in a prompt and its answer together.
    max_model_len: usize,
    r#type: &'static str,
    display_name: String,
    created_at: &'static str,
    lifecycle: &'static str,
    /// The most tokens in a prompt.
    max_input_tokens: usize,
    /// The most tokens in an answer.
    max_tokens: usize,
}

// The body of `/v1/models`. The last three fields are those of a page in Anthropic's API.
#[derive(Serialize, ToSchema)]
pub struct ModelList {
    object: &'static str,
    data: Vec<Model>,
    has_more: bool,
    first_id: String,
    last_id: String,
}

/// `GET /v1/models`.
pub async fn list(server: State<Arc<Server>>) -> Json<ModelList> {
    let Json(model) = retrieve(server).await;
    let id = model.id.clone();
    Json(ModelList { object: "list", data: vec![model], has_more: false, first_id: id.clone(), last_id: id })
}

/// `GET /v1/models/{name}`. Any name stands for the served model, as it does in requests.
pub async fn retrieve(State(server): State<Arc<Server>>) -> Json<Model> {
    let name = &server.info.served_model_name;
    let limits = server.info.token_limits();
    Json(Model {
        id: name.clone(),
        object: "model",
        created: 0,
        owned_by: name.clone(),
        max_model_len: limits.total,
        r#type: "model",
        display_name: name.clone(),
        created_at: "1970-01-01T00:00:00Z",
        lifecycle: "active",
        max_input_tokens: limits.input,
        max_tokens: limits.total - 1,
    })
}

pub fn describe(document: &mut Document) {
    document.get("/v1/models", "List the served model").response::<ModelList>();
    document.get("/v1/models/{name}", "Describe it, under any name").path_parameter("name").response::<Model>();
}

//! `/v1/models`, which lists the one served model.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::common::openapi_builder::Document;
use crate::api::common::server::Server;

// OpenAI's `Model` object.
#[derive(Serialize, ToSchema)]
pub struct Model {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: String,
}

// The body of `/v1/models`.
#[derive(Serialize, ToSchema)]
pub struct ModelList {
    object: &'static str,
    data: Vec<Model>,
}

/// `GET /v1/models`.
pub async fn list(server: State<Arc<Server>>) -> Json<ModelList> {
    let Json(model) = retrieve(server).await;
    Json(ModelList { object: "list", data: vec![model] })
}

/// `GET /v1/models/{name}`. Any name stands for the served model, as it does in requests.
pub async fn retrieve(State(server): State<Arc<Server>>) -> Json<Model> {
    let name = &server.info.served_model_name;
    Json(Model { id: name.clone(), object: "model", created: 0, owned_by: name.clone() })
}

pub fn describe(document: &mut Document) {
    document.get("/v1/models", "List the served model").response::<ModelList>();
    document.get("/v1/models/{name}", "Describe it, under any name").path_parameter("name").response::<Model>();
}

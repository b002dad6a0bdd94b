//! The routes that SageMaker and Vertex AI call.

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::generate::{self, Route};
use super::request::GenerateRequest;
use super::{TgiError, root};
use crate::api::body::Body;
use crate::api::error::ApiError;
use crate::api::openai::{chat, completions};
use crate::api::openapi::Document;
use crate::api::{Server, sse};

/// The first of these that is present decides which route's body it is.
#[derive(Deserialize, ToSchema)]
struct InvocationRequest {
    inputs: Option<Value>,
    messages: Option<Value>,
    prompt: Option<Value>,
}

pub async fn invocations(server: Arc<Server>, body: Body) -> Result<Response, ApiError> {
    match body.parse()? {
        InvocationRequest { inputs: Some(_), .. } => root(server, body).await,
        InvocationRequest { messages: Some(_), .. } => chat::respond(server, body).await,
        InvocationRequest { prompt: Some(_), .. } => completions::respond(server, body).await,
        _ => Err(ApiError::invalid("body", "must have `inputs`, `messages` or `prompt`")),
    }
}

#[derive(Deserialize, ToSchema)]
struct VertexRequest {
    /// Bodies of `/generate` or of `/v1/chat/completions`.
    instances: Vec<Map<String, Value>>,
}

#[derive(Serialize, ToSchema)]
struct VertexResponse {
    predictions: Vec<String>,
}

pub async fn vertex(server: Arc<Server>, body: Body) -> Result<Response, ApiError> {
    let VertexRequest { instances } = body.parse()?;
    if instances.is_empty() {
        return Err(ApiError::invalid("instances", "cannot be empty"));
    }
    server.caps.check_batch("instances", instances.len())?;
    let predictions = try_join_all(instances.into_iter().map(|instance| predict(&server, body.part(instance)))).await?;
    Ok(Json(VertexResponse { predictions }).into_response())
}

/// The model's text as it is, with any reasoning and calls left in it.
async fn predict(server: &Arc<Server>, instance: Body) -> Result<String, ApiError> {
    let plan = |server: &Server, body: &Body| {
        if body.get("inputs").is_some() {
            let request = body.parse::<GenerateRequest>()?.for_vertex();
            return Ok((generate::prepare(server, request, Route::default())?.0, ()));
        }
        body.refuse(&[("n", |count| count == 1)])?;
        Ok((chat::prepare(server, body)?.0, ()))
    };
    let (mut generations, ()) = server.admit(instance, plan).await?;
    Ok(generations.remove(0).collect().await?.0.text())
}

pub fn describe(document: &mut Document) {
    let example = json!({"inputs": "The sea is", "parameters": {"max_new_tokens": 20}});
    let summary = "SageMaker: the body and reply of `/`, chat or completions";
    document
        .post::<TgiError>("/invocations", summary, example.clone())
        .takes::<InvocationRequest>()
        .gives::<Value>()
        .streams::<Value>(Some(sse::DONE));
    document
        .post::<TgiError>("/vertex", "Vertex AI: answer several instances", json!({"instances": [example]}))
        .takes::<VertexRequest>()
        .gives::<VertexResponse>();
}

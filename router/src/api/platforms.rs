//! The routes that SageMaker and Vertex AI call.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::response::{IntoResponse, Response};
use futures_util::future::try_join_all;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::common::error::ApiError;
use super::common::request::body::Body;
use super::common::request::unsupported_settings::refuse_unsupported_settings;
use super::common::response::sse;
use super::common::security::cache_salt::CacheSaltField;
use super::common::server::{AdmittedRequest, Server};
use super::openai::{chat, completions};
use super::openapi::Document;
use super::tgi::generate::{self, RouteOptions};
use super::tgi::{TgiError, root};

/// The first of these that is present decides which route's body it is.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the body, which the chosen route parses")]
struct InvocationRequest {
    inputs: Option<Value>,
    messages: Option<Value>,
    prompt: Option<Value>,
}

pub async fn invocations(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let find = |_: &Server, body: &Body| Ok(["inputs", "messages", "prompt"].map(|name| body.raw(name).is_some()));
    match server.with_parsed_body(&request, find).await? {
        [true, _, _] => root(server, request).await,
        [_, true, _] => chat::respond(server, request).await,
        [_, _, true] => completions::respond(server, request).await,
        _ => Err(ApiError::invalid("body", "must have `inputs`, `messages` or `prompt`")),
    }
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the body, each instance of which is parsed by itself")]
struct VertexRequest {
    /// Bodies of `/generate` or of `/v1/chat/completions`.
    instances: Vec<Map<String, Value>>,
}

#[derive(Serialize, ToSchema)]
struct VertexResponse {
    predictions: Vec<String>,
}

pub async fn vertex(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let scope = request.scope;
    let split = move |server: &Server, body: &Body| {
        let found = (scope.with_salts_from(body)?, instances(server, body)?);
        refuse_unsupported_settings(body, &server.defaults).map(|()| found)
    };
    let (scope, instances) = server.with_parsed_body(&request, split).await?;
    // Each instance counts as a request.
    let mut slots: Vec<_> =
        instances[1..].iter().map(|_| server.reserve(request.slot.label.clone())).collect::<Result<_, _>>()?;
    slots.push(request.slot);
    let calls = instances.into_iter().zip(slots).map(|(json, slot)| AdmittedRequest { json, slot, scope });
    let predictions = try_join_all(calls.map(|request| predict(&server, request))).await?;
    Ok(Json(VertexResponse { predictions }).into_response())
}

/// The JSON text of each. There is at least one.
fn instances(server: &Server, body: &Body) -> Result<Vec<Bytes>, ApiError> {
    let listed = body.raw("instances").and_then(|list| serde_json::from_str::<Vec<&RawValue>>(list.get()).ok());
    let Some(listed) = listed.filter(|listed| listed.iter().all(|instance| instance.get().starts_with('{'))) else {
        return Err(ApiError::invalid("instances", "must be a list of objects"));
    };
    if listed.is_empty() {
        return Err(ApiError::invalid("instances", "cannot be empty"));
    }
    server.caps.check_batch_size("instances", listed.len())?;
    Ok(listed.iter().map(|instance| Bytes::from(instance.get().to_owned())).collect())
}

/// The model's text as it is, with any reasoning and calls left in it.
async fn predict(server: &Arc<Server>, instance: AdmittedRequest) -> Result<String, ApiError> {
    let plan = |server: &Server, body: &Body| {
        if body.raw("inputs").is_some() {
            return generate::prepare(server, body, RouteOptions::VERTEX).map(|(plan, answer)| (plan, Some(answer)));
        }
        body.refuse_unsupported(&[("n", |count| count == 1)])?;
        Ok((chat::prepare(server, body)?.0, None))
    };
    match server.start(instance, plan).await? {
        (generations, Some(answer)) => answer.text(generations).await,
        (mut generations, None) => Ok(generations.remove(0).collect().await?.0.text()),
    }
}

pub fn describe(document: &mut Document) {
    let example = json!({"inputs": "The sea is", "parameters": {"max_new_tokens": 20}});
    let summary = "SageMaker: the body and reply of `/`, chat or completions";
    document
        .post::<TgiError>("/invocations", summary, example.clone())
        .request_fields::<InvocationRequest>()
        .response::<Value>()
        .event_stream::<Value>(Some(sse::DONE));
    document
        .post::<TgiError>("/vertex", "Vertex AI: answer several instances", json!({"instances": [example]}))
        .request_fields::<VertexRequest>()
        .request_fields::<CacheSaltField>()
        .response::<VertexResponse>();
}

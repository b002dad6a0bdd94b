//! The routes that SageMaker and Vertex AI call. Both accept the bodies of other routes, and hand them on.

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
use super::common::openapi_builder::Document;
use super::common::request::body::Body;
use super::common::request::unsupported_settings::refuse_unsupported_settings;
use super::common::response::sse;
use super::common::security::cache_salt::CacheSaltField;
use super::common::server::{AdmittedRequest, Prepared, Server};
use super::openai::{chat, completions};
use super::tgi::generate::{self, RouteOptions};
use super::tgi::{TgiError, root};

/// The first of these fields that is present decides which route the body is for.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the body, which the chosen route parses")]
struct InvocationRequest {
    inputs: Option<Value>,
    messages: Option<Value>,
    prompt: Option<Value>,
}

/// `POST /invocations`, SageMaker's one route.
pub async fn invocations(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let find_input_field = |_: &Server, body: &Body| {
        Ok(["inputs", "messages", "prompt"].into_iter().find(|name| body.raw(name).is_some()))
    };
    match server.with_parsed_body(&request, find_input_field).await? {
        Some("inputs") => root(server, request).await,
        Some("messages") => chat::respond(server, request).await,
        Some("prompt") => completions::respond(server, request).await,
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

/// `POST /vertex`, which answers a list of instances concurrently.
pub async fn vertex(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let scope = request.scope;
    let split = move |server: &Server, body: &Body| {
        let scope = scope.with_salts_from(body)?;
        let instances = split_instances(server, body)?;
        refuse_unsupported_settings(body, &server.defaults)?;
        Ok((scope, instances))
    };
    let (scope, instances) = server.with_parsed_body(&request, split).await?;
    // Each instance counts as a request, and this request already has one slot.
    let mut slots = Vec::new();
    for _ in 1..instances.len() {
        slots.push(server.reserve(request.slot.label.clone())?);
    }
    slots.push(request.slot);
    let requests = instances.into_iter().zip(slots).map(|(json, slot)| AdmittedRequest { json, slot, scope });
    let predictions = try_join_all(requests.map(|instance| predict(&server, instance))).await?;
    Ok(Json(VertexResponse { predictions }).into_response())
}

/// Returns the JSON text of each instance. The list is never empty.
fn split_instances(server: &Server, body: &Body) -> Result<Vec<Bytes>, ApiError> {
    let listed = body.raw("instances").and_then(|list| serde_json::from_str::<Vec<&RawValue>>(list.get()).ok());
    let Some(listed) = listed.filter(|listed| listed.iter().all(|instance| instance.get().starts_with('{'))) else {
        return Err(ApiError::invalid("instances", "must be a list of objects"));
    };
    if listed.is_empty() {
        return Err(ApiError::invalid("instances", "cannot be empty"));
    }
    server.request_limits.check_batch_size("instances", listed.len())?;
    Ok(listed.iter().map(|instance| Bytes::from(instance.get().to_owned())).collect())
}

/// Answers one instance with the model's raw text, in which any reasoning and tool calls are left.
async fn predict(server: &Arc<Server>, instance: AdmittedRequest) -> Result<String, ApiError> {
    // Only a body of `/generate` needs its responder, which applies `best_of` and `return_full_text`.
    let prepare = |server: &Server, body: &Body| {
        if body.raw("inputs").is_some() {
            let Prepared { plan, responder, defaults } = generate::prepare(server, body, RouteOptions::VERTEX)?;
            return Ok(Prepared { plan, responder: Some(responder), defaults });
        }
        body.refuse_unsupported(&[("n", |count| count == 1.0)])?;
        let Prepared { plan, defaults, .. } = chat::prepare(server, body)?;
        Ok(Prepared { plan: plan.with_raw_stop_strings(), responder: None, defaults })
    };
    let (mut generations, responder) = server.start(instance, prepare).await?;
    if let Some(responder) = responder {
        return responder.text(generations).await;
    }
    let (output, _) = generations.remove(0).collect().await?;
    Ok(output.text())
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

//! `/v1/responses`, without the state that OpenAI keeps between requests.

mod request;
mod response;

use std::sync::Arc;

use axum::response::Response;
use serde_json::{Value, json};

use self::request::ResponsesInput;
use self::response::{ResponseObject, ResponseWriter};
use super::error::OpenAiError;
use super::parameters::DecodingParameters;
use crate::api::common::content_blocks::{self, Prepared};
use crate::api::common::error::{ApiError, check_positive};
use crate::api::common::request::body::Body;
use crate::api::common::security::cache_salt::CacheSaltField;
use crate::api::common::server::{AdmittedRequest, Server};
use crate::api::openapi::Document;

pub async fn respond(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    content_blocks::respond(server, request, prepare).await
}

fn prepare(server: &Server, body: &Body) -> Prepared<ResponseWriter> {
    let (decoding, input) = (DecodingParameters::parse(body)?, ResponsesInput::parse(body)?);
    check_positive("max_output_tokens", input.max_output_tokens)?;
    let options = decoding.options(&server.defaults, input.max_output_tokens, None)?;
    let (plan, turn) = server.plan_chat(input.into_conversation()?, options)?;
    let is_streaming = decoding.is_streaming();
    let model = server.info.response_model_name(decoding.model)?;
    Ok((plan, (turn, ResponseWriter::new(model, is_streaming, body, &server.defaults)?)))
}

pub fn describe(document: &mut Document) {
    let example = json!({"input": "How deep is the sea?", "max_output_tokens": 100});
    document
        .post::<OpenAiError>("/v1/responses", "Answer a list of items. Nothing is stored", example)
        .request_fields::<ResponsesInput>()
        .request_fields::<DecodingParameters>()
        .request_fields::<CacheSaltField>()
        .response::<ResponseObject>()
        .event_stream::<Value>(None);
}

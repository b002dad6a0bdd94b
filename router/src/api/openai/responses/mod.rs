//! `/v1/responses`, without the state that OpenAI keeps between requests.

mod request;
mod response;

use std::sync::Arc;

use axum::response::Response;
use serde_json::{Value, json};

use self::request::ResponsesInput;
use self::response::{ResponseObject, Writer};
use super::error::OpenAiError;
use super::parameters::Decoding;
use crate::api::common::content_blocks::{self, Prepared};
use crate::api::common::error::{ApiError, check_positive};
use crate::api::common::request::body::Body;
use crate::api::common::security::cache_salt::Salted;
use crate::api::common::server::{Call, Server};
use crate::api::openapi::Document;

pub async fn respond(server: Arc<Server>, call: Call) -> Result<Response, ApiError> {
    content_blocks::respond(server, call, prepare).await
}

fn prepare(server: &Server, body: &Body) -> Prepared<Writer> {
    let (decoding, input) = (Decoding::parse(body)?, ResponsesInput::parse(body)?);
    check_positive("max_output_tokens", input.max_output_tokens)?;
    let options = decoding.options(&server.defaults, input.max_output_tokens, None)?;
    let (plan, turn) = server.plan_turn(input.into_conversation()?, options)?;
    let streams = decoding.streams();
    let model = server.info.name_in_reply(decoding.model)?;
    Ok((plan, (turn, Writer::new(model, streams, body, &server.defaults)?)))
}

pub fn describe(document: &mut Document) {
    let example = json!({"input": "How deep is the sea?", "max_output_tokens": 100});
    document
        .post::<OpenAiError>("/v1/responses", "Answer a list of items. Nothing is stored", example)
        .takes::<ResponsesInput>()
        .takes::<Decoding>()
        .takes::<Salted>()
        .gives::<ResponseObject>()
        .streams::<Value>(None);
}

//! `/v1/responses`, without the state that OpenAI keeps between requests.

mod request;
mod response;

use std::sync::Arc;

use axum::response::Response;
use serde_json::{Value, json};

use self::request::ResponsesInput;
use self::response::{ResponseObject, Writer};
use super::OpenAiError;
use super::parameters::Decoding;
use crate::api::blocks::Prepared;
use crate::api::body::Body;
use crate::api::cache_salt::Salted;
use crate::api::error::{ApiError, check_positive};
use crate::api::openapi::Document;
use crate::api::{Call, Server, blocks};

pub async fn respond(server: Arc<Server>, call: Call) -> Result<Response, ApiError> {
    blocks::respond(server, call, prepare).await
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

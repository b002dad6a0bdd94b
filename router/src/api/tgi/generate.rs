//! `/generate`, `/generate_stream` and `/`.

use std::sync::{Arc, Once};

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use serde::Deserialize;
use serde_json::json;
use utoipa::ToSchema;

use super::TgiError;
use super::request::{GenerateParameters, GenerateRequest};
use super::response::{GenerateResponse, StreamEvent, Writer};
use crate::api::body::Body;
use crate::api::error::{ApiError, check_range};
use crate::api::format::OutputFormat;
use crate::api::headers::Headers;
use crate::api::openapi::Document;
use crate::api::{Server, sse};
use crate::generation::{Generation, Plan, sort_likeliest_first};

#[derive(Deserialize, ToSchema)]
struct StreamSwitch {
    stream: Option<bool>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Route {
    streams: bool,
    /// `/` returns the full text by default, and a whole answer in a list.
    is_root: bool,
}

pub async fn generate(server: Arc<Server>, body: Body) -> Result<Response, ApiError> {
    respond(server, body, Route::default()).await
}

pub async fn generate_stream(server: Arc<Server>, body: Body) -> Result<Response, ApiError> {
    respond(server, body, Route { streams: true, is_root: false }).await
}

/// `POST /`, which Hugging Face's clients use for both.
pub async fn root(server: Arc<Server>, body: Body) -> Result<Response, ApiError> {
    let streams = body.parse::<StreamSwitch>()?.stream.unwrap_or(false);
    respond(server, body, Route { streams, is_root: true }).await
}

pub(super) struct Answer {
    writer: Writer,
    headers: Headers,
}

async fn respond(server: Arc<Server>, body: Body, route: Route) -> Result<Response, ApiError> {
    let (mut generations, answer) =
        server.admit(body, move |server, body| prepare(server, body.parse()?, route)).await?;
    if route.streams { Ok(answer.stream(generations.remove(0))) } else { answer.whole(generations, route).await }
}

pub(super) fn prepare(server: &Server, request: GenerateRequest, route: Route) -> Result<(Plan, Answer), ApiError> {
    let GenerateRequest { inputs, parameters } = request;
    if inputs.is_empty() {
        return Err(ApiError::invalid("inputs", "cannot be empty"));
    }
    let mut parameters = parameters.unwrap_or_else(GenerateParameters::absent);
    let tokenizer = server.generator.tokenizer();
    let mut options = parameters.options(route.streams, &server.caps)?;
    let format = OutputFormat::resolve(parameters.grammar.take(), "grammar")?;
    options.grammar = format.map(|format| format.grammar(tokenizer));
    if options.score_prompt && !server.caps.enable_prefill_logprobs {
        options.score_prompt = false;
        static NOTICE: Once = Once::new();
        NOTICE
            .call_once(|| tracing::warn!("A request asked for details.prefill, which needs --enable-prefill-logprobs"));
    }
    check_range("truncate", parameters.truncate, 1..=server.info.max_input_tokens)?;
    let prompts = [tokenizer.encode_prompt(&inputs, parameters.truncate)?];

    let headers = Headers::new(&server.info, inputs.chars().count());
    let full_text = parameters.return_full_text.unwrap_or(route.is_root);
    let writer = Writer {
        vocabulary: tokenizer.vocabulary().clone(),
        details: parameters.wants_details(),
        first_prompt_token: prompts[0].first().copied().filter(|_| options.score_prompt),
        generated_text: if full_text { inputs } else { String::new() },
        index: 0,
    };
    Ok((server.generator.plan(&prompts, options)?, Answer { writer, headers }))
}

impl Answer {
    async fn whole(self, generations: Vec<Generation>, route: Route) -> Result<Response, ApiError> {
        let mut answers = try_join_all(generations.into_iter().map(Generation::collect)).await?;
        // The details of a long answer take long enough to write to stall other streams.
        let response = tokio::task::spawn_blocking(move || {
            sort_likeliest_first(&mut answers);
            let (_, summary) = answers[0];
            let (headers, body) =
                (self.headers.for_whole(summary.prompt_tokens, &[summary]), self.writer.whole(&answers));
            if route.is_root { (headers, Json([body])).into_response() } else { (headers, Json(body)).into_response() }
        });
        Ok(response.await?)
    }

    fn stream(mut self, generation: Generation) -> Response {
        let events = generation.into_stream().map(move |output| match output {
            Ok(output) => sse::event(&self.writer.event(&output)),
            Err(error) => sse::event(&TgiError::from(ApiError::from(error))),
        });
        sse::respond(self.headers, events)
    }
}

pub fn describe(document: &mut Document) {
    let example = || json!({"inputs": "The sea is", "parameters": {"max_new_tokens": 20}});
    document
        .post::<TgiError>("/generate", "Continue text", example())
        .takes::<GenerateRequest>()
        .gives::<GenerateResponse>();
    document
        .post::<TgiError>("/generate_stream", "Continue text, a token at a time", example())
        .takes::<GenerateRequest>()
        .streams::<StreamEvent>(None);
    document
        .post::<TgiError>("/", "Either of those, chosen by `stream`", example())
        .takes::<GenerateRequest>()
        .takes::<StreamSwitch>()
        .gives_list::<GenerateResponse>()
        .streams::<StreamEvent>(None);
}

//! `/generate`, `/generate_stream` and `/`.

use std::sync::{Arc, Once};

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use serde::Deserialize;
use serde_json::json;
use utoipa::ToSchema;

use super::error::TgiError;
use super::request::{GenerateParameters, GenerateRequest};
use super::response::{GenerateResponse, StreamEvent, Writer};
use crate::api::common::error::{ApiError, check_range};
use crate::api::common::request::body::Body;
use crate::api::common::request::output_format::OutputFormat;
use crate::api::common::response::headers::Headers;
use crate::api::common::response::sse;
use crate::api::common::security::cache_salt::Salted;
use crate::api::common::server::{Call, Server};
use crate::api::openapi::Document;
use crate::generation::{Generation, Plan, sort_likeliest_first};

#[derive(Deserialize, ToSchema)]
struct StreamSwitch {
    stream: Option<bool>,
}

#[derive(Clone, Copy, Default)]
pub struct Route {
    streams: bool,
    /// `/` returns the full text by default, and a whole answer in a list.
    is_root: bool,
    /// TGI samples for Vertex AI even if `parameters` does not ask it to.
    samples_by_default: bool,
}

impl Route {
    pub const VERTEX: Self = Self { streams: false, is_root: false, samples_by_default: true };
}

pub async fn generate(server: Arc<Server>, call: Call) -> Result<Response, ApiError> {
    respond(server, call, |_| Ok(Route::default())).await
}

pub async fn generate_stream(server: Arc<Server>, call: Call) -> Result<Response, ApiError> {
    respond(server, call, |_| Ok(Route { streams: true, ..Route::default() })).await
}

/// `POST /`, which Hugging Face's clients use for both.
pub async fn root(server: Arc<Server>, call: Call) -> Result<Response, ApiError> {
    let route = |body: &Body| {
        let streams = body.parse::<StreamSwitch>()?.stream.unwrap_or(false);
        Ok(Route { streams, is_root: true, ..Route::default() })
    };
    respond(server, call, route).await
}

pub struct Answer {
    writer: Writer,
    headers: Headers,
    route: Route,
}

async fn respond(
    server: Arc<Server>,
    call: Call,
    route: fn(&Body) -> Result<Route, ApiError>,
) -> Result<Response, ApiError> {
    let (mut generations, answer) = server.start(call, move |server, body| prepare(server, body, route(body)?)).await?;
    if answer.route.streams { Ok(answer.stream(generations.remove(0))) } else { answer.whole(generations).await }
}

pub fn prepare(server: &Server, body: &Body, route: Route) -> Result<(Plan, Answer), ApiError> {
    let GenerateRequest { inputs, parameters } = body.parse()?;
    body.note_nested::<GenerateParameters>("parameters");
    body.note_nested::<Salted>("parameters");
    if inputs.is_empty() {
        return Err(ApiError::invalid("inputs", "cannot be empty"));
    }
    // TGI samples when `parameters` is left out, though not when it is empty.
    let samples_by_default = route.samples_by_default || parameters.is_none();
    let mut parameters = parameters.unwrap_or_default();
    parameters.do_sample.get_or_insert(samples_by_default);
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
    if parameters.truncate.is_none() {
        server.check_length(&inputs)?;
    }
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
    Ok((server.generator.plan(&prompts, options)?, Answer { writer, headers, route }))
}

impl Answer {
    /// The `generated_text` of the whole answer.
    pub async fn text(self, generations: Vec<Generation>) -> Result<String, ApiError> {
        let mut answers = try_join_all(generations.into_iter().map(Generation::collect)).await?;
        sort_likeliest_first(&mut answers);
        Ok(self.writer.generated_text + &answers[0].0.text())
    }

    async fn whole(self, generations: Vec<Generation>) -> Result<Response, ApiError> {
        let mut answers = try_join_all(generations.into_iter().map(Generation::collect)).await?;
        // The details of a long answer take long enough to write to stall other streams.
        let response = tokio::task::spawn_blocking(move || {
            sort_likeliest_first(&mut answers);
            let (_, summary) = answers[0];
            let (headers, body) =
                (self.headers.for_whole(summary.prompt_tokens, &[summary]), self.writer.whole(&answers));
            if self.route.is_root {
                (headers, Json([body])).into_response()
            } else {
                (headers, Json(body)).into_response()
            }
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
        .takes::<Salted>()
        .gives::<GenerateResponse>();
    document
        .post::<TgiError>("/generate_stream", "Continue text, a token at a time", example())
        .takes::<GenerateRequest>()
        .takes::<Salted>()
        .streams::<StreamEvent>(None);
    document
        .post::<TgiError>("/", "Either of those, chosen by `stream`", example())
        .takes::<GenerateRequest>()
        .takes::<Salted>()
        .takes::<StreamSwitch>()
        .gives_list::<GenerateResponse>()
        .streams::<StreamEvent>(None);
}

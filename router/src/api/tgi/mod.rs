//! TGI's own routes.

mod error;
mod request;
mod response;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde::Deserialize;

pub use self::error::TgiError;
use self::request::{GenerateRequest, Parameters};
use self::response::Writer;
use super::body::{Body, ReadBody};
use super::error::{ApiError, check_range};
use super::headers::Headers;
use super::{Server, sse};
use crate::generation::{Generation, Slot};

pub async fn generate(
    State(server): State<Arc<Server>>,
    ReadBody(body, _): ReadBody<TgiError>,
) -> Result<Response, TgiError> {
    Ok(respond(&server, body, Route::Generate).await?)
}

pub async fn generate_stream(
    State(server): State<Arc<Server>>,
    ReadBody(body, _): ReadBody<TgiError>,
) -> Result<Response, TgiError> {
    Ok(respond(&server, body, Route::GenerateStream).await?)
}

/// `POST /`, which Hugging Face's clients use for both.
pub async fn root(
    State(server): State<Arc<Server>>,
    ReadBody(body, _): ReadBody<TgiError>,
) -> Result<Response, TgiError> {
    #[derive(Deserialize)]
    struct Mode {
        stream: Option<bool>,
    }
    let stream = body.parse::<Mode>()?.stream.unwrap_or(false);
    Ok(respond(&server, body, Route::Root { stream }).await?)
}

#[derive(Clone, Copy)]
enum Route {
    Generate,
    GenerateStream,
    /// Returns the full text by default, and a whole answer in a list.
    Root {
        stream: bool,
    },
}

impl Route {
    fn streams(self) -> bool {
        matches!(self, Self::GenerateStream | Self::Root { stream: true })
    }

    fn is_root(self) -> bool {
        matches!(self, Self::Root { .. })
    }
}

struct Answer {
    generation: Generation,
    writer: Writer,
    headers: Headers,
}

async fn respond(server: &Arc<Server>, body: Body, route: Route) -> Result<Response, ApiError> {
    let prepare = move |server: &Server, slot, body: &Body| start(server, slot, body, route);
    let answer = server.admit(body, prepare).await?;
    if route.streams() { Ok(answer.stream()) } else { answer.whole(route).await }
}

fn start(server: &Server, slot: Slot, body: &Body, route: Route) -> Result<Answer, ApiError> {
    let GenerateRequest { inputs, parameters } = body.parse()?;
    if inputs.is_empty() {
        return Err(ApiError::invalid("inputs", "cannot be empty"));
    }
    let parameters = parameters.unwrap_or_else(Parameters::absent);
    let options = parameters.options(route.streams())?;
    let truncate = parameters.truncate;
    check_range("truncate", truncate, 1..=server.info.max_input_tokens)?;
    let tokenizer = server.generator.tokenizer();
    let prompts = [tokenizer.encode_prompt(&inputs, truncate)?];
    let generation = server.generator.start(slot, &prompts, &options)?.remove(0);

    let headers = Headers::new(&server.info, inputs.chars().count());
    let full_text = parameters.return_full_text.unwrap_or(route.is_root());
    let writer = Writer {
        vocabulary: tokenizer.vocabulary().clone(),
        details: parameters.wants_details(),
        first_prompt_token: options.score_prompt.then_some(prompts[0][0]),
        generated_text: if full_text { inputs } else { String::new() },
        index: 0,
    };
    Ok(Answer { generation, writer, headers })
}

impl Answer {
    async fn whole(self, route: Route) -> Result<Response, ApiError> {
        let (output, summary) = self.generation.collect().await?;
        let headers = self.headers.for_whole(summary.prompt_tokens, &[summary]);
        // The details of a long answer take long enough to write to stall other streams.
        let response = tokio::task::spawn_blocking(move || {
            let body = self.writer.whole(&output, &summary);
            if route.is_root() {
                (headers, Json([body])).into_response()
            } else {
                (headers, Json(body)).into_response()
            }
        });
        Ok(response.await?)
    }

    fn stream(mut self) -> Response {
        let outputs = self.generation.into_stream();
        let events = outputs.map(move |output| match output {
            Ok(output) => sse::event(&self.writer.event(&output)),
            Err(error) => sse::event(&TgiError::from(ApiError::from(error))),
        });
        sse::respond(self.headers, events)
    }
}

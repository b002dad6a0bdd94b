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
use self::request::GenerateRequest;
use self::response::{GenerateResponse, Writer};
use super::body::{Body, ReadBody};
use super::error::{ApiError, check_range};
use super::headers::Headers;
use super::{Server, sse};
use crate::generation::{Generation, Slot};

pub async fn generate(
    State(server): State<Arc<Server>>,
    ReadBody(body, _): ReadBody<TgiError>,
) -> Result<Response, TgiError> {
    let route = Route {
        streams: false,
        full_text: false,
    };
    let answer = server
        .admit(move |server, slot| start(server, slot, &body, route))
        .await?;
    answer
        .whole(|response| Json(response).into_response())
        .await
}

pub async fn generate_stream(
    State(server): State<Arc<Server>>,
    ReadBody(body, _): ReadBody<TgiError>,
) -> Result<Response, TgiError> {
    let route = Route {
        streams: true,
        full_text: false,
    };
    Ok(server
        .admit(move |server, slot| start(server, slot, &body, route))
        .await?
        .stream())
}

/// `POST /`, which Hugging Face's clients use for both.
pub async fn generate_either(
    State(server): State<Arc<Server>>,
    ReadBody(body, _): ReadBody<TgiError>,
) -> Result<Response, TgiError> {
    #[derive(Deserialize)]
    struct Mode {
        stream: Option<bool>,
    }
    let route = Route {
        streams: body.parse::<Mode>()?.stream.unwrap_or(false),
        full_text: true,
    };
    let answer = server
        .admit(move |server, slot| start(server, slot, &body, route))
        .await?;
    if route.streams {
        return Ok(answer.stream());
    }
    answer
        .whole(|response| Json([response]).into_response())
        .await
}

#[derive(Clone, Copy)]
struct Route {
    streams: bool,
    /// The default of `return_full_text`.
    full_text: bool,
}

struct Answer {
    generation: Generation,
    writer: Writer,
    headers: Headers,
}

fn start(server: &Server, slot: Slot, body: &Body, route: Route) -> Result<Answer, ApiError> {
    let GenerateRequest { inputs, parameters } = body.parse()?;
    if inputs.is_empty() {
        return Err(ApiError::invalid("inputs", "cannot be empty"));
    }
    let parameters = parameters.unwrap_or_else(request::Parameters::absent);
    let options = parameters.options(route.streams)?;
    check_range(
        "truncate",
        parameters.truncate,
        1..=server.info.max_input_tokens,
    )?;
    let tokenizer = server.generator.tokenizer();
    let prompts = [tokenizer.encode_prompt(&inputs, parameters.truncate)?];
    let generation = server.generator.start(slot, &prompts, &options)?.remove(0);

    let headers = Headers::new(&server.info, inputs.chars().count());
    let full_text = parameters.return_full_text.unwrap_or(route.full_text);
    let writer = Writer {
        vocabulary: tokenizer.vocabulary().clone(),
        details: parameters.wants_details(),
        first_prompt_token: options.score_prompt.then_some(prompts[0][0]),
        generated_text: if full_text { inputs } else { String::new() },
        index: 0,
    };
    Ok(Answer {
        generation,
        writer,
        headers,
    })
}

impl Answer {
    async fn whole(self, wrap: fn(GenerateResponse) -> Response) -> Result<Response, TgiError> {
        let (output, summary) = self.generation.collect().await.map_err(ApiError::from)?;
        let headers = self.headers.for_whole(summary.prompt_tokens, &[summary]);
        // The details of a long answer take long enough to write to stall other streams.
        let body = tokio::task::spawn_blocking(move || wrap(self.writer.whole(&output, &summary)));
        Ok((headers, body.await.map_err(ApiError::from)?).into_response())
    }

    fn stream(self) -> Response {
        let mut writer = self.writer;
        let events = self
            .generation
            .into_stream()
            .map(move |output| match output {
                Ok(output) => sse::event(&writer.event(&output)),
                Err(error) => sse::event(&TgiError::from(ApiError::from(error))),
            });
        sse::respond(self.headers, events)
    }
}

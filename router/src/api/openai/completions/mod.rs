//! The handler of `/v1/completions`.

mod echo;
mod request;
mod response;

use std::sync::Arc;

use axum::response::Response;
use serde_json::json;

use self::echo::Echo;
use self::request::{CompletionInput, Prompt};
use self::response::{CompletionChoice, CompletionChoiceWriter};
use super::error::OpenAiError;
use super::parameters::{ChoiceParameters, DecodingParameters};
use super::responder::{Envelope, Responder};
use super::structured_outputs::VllmConstraints;
use super::token_reports::TokenReportRequest;
use crate::api::common::error::ApiError;
use crate::api::common::openapi_builder::Document;
use crate::api::common::request::body::Body;
use crate::api::common::request::output_format::OutputFormat;
use crate::api::common::request::prompt_edits::PromptEdits;
use crate::api::common::response::headers::StatsHeaders;
use crate::api::common::response::sse;
use crate::api::common::security::cache_salt::CacheSaltField;
use crate::api::common::server::{AdmittedRequest, Prepared, Server};
use crate::generation::Options;
use crate::limits::MAX_ECHOED_TOKENS;
use crate::protocol::Logprobs;

/// `POST /v1/completions`.
pub async fn respond(server: Arc<Server>, request: AdmittedRequest) -> Result<Response, ApiError> {
    let (generations, responder) = server.start(request, prepare).await?;
    responder.respond(generations).await
}

fn prepare(server: &Server, body: &Body) -> Result<Prepared<Responder<CompletionChoiceWriter>>, ApiError> {
    let tokenizer = server.generator.tokenizer();
    let decoding = DecodingParameters::parse(body)?;
    let choices: ChoiceParameters = body.parse()?;
    let mut input = CompletionInput::parse(body, &server.request_limits)?;
    let structured_output = OutputFormat::resolve(input.response_format.take(), "response_format")?;
    let structured_output = VllmConstraints::resolve(body, structured_output)?;
    let reports: TokenReportRequest = body.parse()?;
    let prompts = input.prompts();
    let num_choices = choices.num_choices(prompts.len())?;
    let (_, max_tokens) = choices.max_tokens();
    let mut options = Options {
        choices: input.num_candidates(num_choices, decoding.is_streaming(), &server.request_limits)?,
        score_prompt: input.echoes() && input.logprobs.is_some(),
        grammar: structured_output.map(|output| output.grammar(tokenizer)),
        ..decoding.options(&server.defaults, max_tokens, input.logprobs)?
    };
    // `best_of` ranks the candidates by their log-probabilities.
    if options.choices > num_choices {
        options.sampling.logprobs = Logprobs::Raw;
    }
    reports.apply(server, decoding.is_streaming(), &mut options)?;
    let keep_special = options.keep_special;
    let (texts, prompt_ids): (Vec<_>, Vec<_>) = input.encode(server, &body.parse()?, max_tokens)?.into_iter().unzip();
    let plan = server.generator.plan(&prompt_ids, options)?;
    let num_prompt_tokens = prompt_ids.iter().map(Vec::len).sum();
    reports.check_size(num_prompt_tokens, num_choices)?;
    if input.echoes() {
        check_echo_size(num_prompt_tokens, num_choices)?;
    }

    let vocabulary = tokenizer.vocabulary();
    let writers = texts.into_iter().zip(&prompt_ids).map(|(text, ids)| {
        let echo = input.echoes().then(|| Arc::new(Echo::new(vocabulary, text, ids, keep_special)));
        let reporter = reports.reporter(server, ids);
        let writer = CompletionChoiceWriter { reporter, top_logprobs: input.logprobs, echo, echoed_characters: 0 };
        vec![writer; num_choices]
    });
    let num_characters = prompts.iter().filter_map(Prompt::text).map(|text| text.chars().count()).sum();
    let headers = StatsHeaders::new(&server.info, num_characters);
    let responder = Responder::new(server, decoding, &choices, headers, writers.collect())?;
    Ok(Prepared { plan, responder, defaults: server.defaults })
}

/// Every choice repeats its prompt, so a large `n` could turn a small request into a huge response.
fn check_echo_size(num_prompt_tokens: usize, num_choices: usize) -> Result<(), ApiError> {
    let echoed = num_prompt_tokens * num_choices;
    if num_choices > 1 && echoed > MAX_ECHOED_TOKENS {
        let rule = format!("may repeat up to {MAX_ECHOED_TOKENS} tokens: those of the prompts × `n`. Given: {echoed}");
        return Err(ApiError::invalid("echo", rule));
    }
    Ok(())
}

pub fn describe(document: &mut Document) {
    let example = json!({"prompt": "The sea is", "max_tokens": 20});
    document
        .post::<OpenAiError>("/v1/completions", "Continue or score text or token ids", example)
        .request_fields::<CompletionInput>()
        .request_fields::<ChoiceParameters>()
        .request_fields::<DecodingParameters>()
        .request_fields::<CacheSaltField>()
        .request_fields::<VllmConstraints>()
        .request_fields::<PromptEdits>()
        .request_fields::<TokenReportRequest>()
        .response::<Envelope<CompletionChoice>>()
        .event_stream::<Envelope<CompletionChoice>>(Some(sse::DONE));
}

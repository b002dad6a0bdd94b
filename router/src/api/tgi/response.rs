//! The response bodies and the stream events of TGI's routes.

use std::mem;
use std::sync::Arc;

use serde::Serialize;
use utoipa::ToSchema;

use crate::generation::{FinishReason, GeneratedToken, Output, Summary};
use crate::text::{Detokenizer, Vocabulary};

// The body of a response that is not streamed.
#[derive(Serialize, ToSchema)]
pub struct GenerateResponse {
    generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
}

#[derive(Serialize, ToSchema)]
struct Details {
    #[serde(flatten)]
    best: SequenceDetails,
    /// The answers that lost, under `best_of`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    best_of_sequences: Vec<BestOfSequence>,
}

#[derive(Serialize, ToSchema)]
struct BestOfSequence {
    generated_text: String,
    #[serde(flatten)]
    details: SequenceDetails,
}

#[derive(Serialize, ToSchema)]
struct SequenceDetails {
    /// `length`, `eos_token` or `stop_sequence`.
    finish_reason: &'static str,
    generated_tokens: usize,
    seed: Option<u64>,
    prefill: Vec<PrefillToken>,
    tokens: Vec<Token>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<Vec<Token>>,
}

// The event for one token. The last event also has `generated_text` and `details`.
#[derive(Serialize, ToSchema)]
pub struct StreamEvent {
    index: usize,
    token: Token,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<Token>,
    generated_text: Option<String>,
    details: Option<StreamDetails>,
}

#[derive(Serialize, ToSchema)]
struct StreamDetails {
    finish_reason: &'static str,
    generated_tokens: usize,
    seed: Option<u64>,
    input_length: usize,
}

#[derive(Serialize, ToSchema)]
struct Token {
    id: u32,
    text: String,
    logprob: f32,
    special: bool,
}

#[derive(Serialize, ToSchema)]
struct PrefillToken {
    id: u32,
    text: String,
    logprob: Option<f32>,
}

/// A writer of generated tokens in TGI's shapes.
#[derive(Clone)]
pub struct GenerateWriter {
    pub vocabulary: Arc<Vocabulary>,
    pub with_details: bool,
    /// The prompt's first token, if the prompt's tokens are to be listed. Nothing predicts it, so it has no score.
    pub first_prompt_token: Option<u32>,
    /// The text written so far. It starts with the prompt under `return_full_text`.
    pub generated_text: String,
    /// The number of tokens written so far, which is also the `index` of the latest event.
    pub num_tokens: usize,
}

impl GenerateWriter {
    /// Writes a response that is not streamed. `candidates` has the best one first.
    pub fn full_response(self, candidates: &[(Output, Summary)]) -> GenerateResponse {
        let BestOfSequence { generated_text, details: best } = self.clone().sequence(&candidates[0]);
        let others = candidates[1..].iter().map(|candidate| self.clone().sequence(candidate));
        GenerateResponse {
            generated_text,
            details: self.with_details.then(|| Details { best, best_of_sequences: others.collect() }),
        }
    }

    fn sequence(mut self, (output, summary): &(Output, Summary)) -> BestOfSequence {
        let tokens = output.tokens.iter().map(|generated| self.push_token(generated)).collect();
        let details = SequenceDetails {
            finish_reason: finish_reason(summary),
            generated_tokens: summary.generated_tokens,
            seed: summary.seed,
            prefill: self.prefill(output),
            tokens,
            top_tokens: output
                .tokens
                .iter()
                .map(|generated| self.top_tokens(generated))
                .filter(|top| !top.is_empty())
                .collect(),
        };
        BestOfSequence { generated_text: self.generated_text, details }
    }

    /// Writes one stream event. These routes always ask for at least one token, so each output has exactly one.
    pub fn event(&mut self, output: &Output) -> StreamEvent {
        let generated = &output.tokens[0];
        let token = self.push_token(generated);
        StreamEvent {
            index: self.num_tokens,
            token,
            top_tokens: self.top_tokens(generated),
            generated_text: output.summary.map(|_| mem::take(&mut self.generated_text)),
            details: output.summary.filter(|_| self.with_details).map(|summary| StreamDetails {
                finish_reason: finish_reason(&summary),
                generated_tokens: summary.generated_tokens,
                seed: summary.seed,
                input_length: summary.prompt_tokens,
            }),
        }
    }

    /// Adds a token to `generated_text`, unless it is special: clients rebuild the text from the tokens in that way.
    fn push_token(&mut self, generated: &GeneratedToken) -> Token {
        self.num_tokens += 1;
        let mut token = self.token(generated.token.id, generated.token.logprob);
        if !token.special {
            token.text.clone_from(&generated.text);
            self.generated_text += &generated.text;
        }
        token
    }

    fn top_tokens(&self, generated: &GeneratedToken) -> Vec<Token> {
        generated.token.top.iter().map(|top| self.token(top.id, top.logprob)).collect()
    }

    fn token(&self, id: u32, logprob: f32) -> Token {
        let text = self.vocabulary.text(id).into_owned();
        Token { id, text, logprob, special: self.vocabulary.is_special(id) }
    }

    fn prefill(&self, output: &Output) -> Vec<PrefillToken> {
        let mut detokenizer = Detokenizer::new(self.vocabulary.clone(), &[], true);
        let first = self.first_prompt_token.map(|id| (id, None));
        let rest = output.prompt_logprobs.iter().map(|token| (token.id, Some(token.logprob)));
        first
            .into_iter()
            .chain(rest)
            .map(|(id, logprob)| PrefillToken { id, text: detokenizer.push(id), logprob })
            .collect()
    }
}

fn finish_reason(summary: &Summary) -> &'static str {
    match summary.reason {
        // TGI tests the length first, even if the last token would have ended the answer anyway.
        _ if summary.generated_tokens == summary.max_new_tokens => "length",
        FinishReason::Length => "length",
        FinishReason::EndOfSequence => "eos_token",
        FinishReason::Stop(_) => "stop_sequence",
    }
}

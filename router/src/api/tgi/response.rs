//! Answers in TGI's shapes.

use std::mem;
use std::sync::Arc;

use serde::Serialize;
use utoipa::ToSchema;

use crate::generation::{FinishReason, GeneratedToken, Output, Summary};
use crate::text::{Detokenizer, Vocabulary};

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

#[derive(Clone)]
pub struct GenerateWriter {
    pub vocabulary: Arc<Vocabulary>,
    pub details: bool,
    /// Set if the prompt's tokens are to be listed. Nothing predicts the first, so it has no score.
    pub first_prompt_token: Option<u32>,
    /// So far, after the prompt if that is to be returned.
    pub generated_text: String,
    /// Of the last token written, counting from 1.
    pub index: usize,
}

impl GenerateWriter {
    /// `answers` has the best first.
    pub fn full_response(self, answers: &[(Output, Summary)]) -> GenerateResponse {
        let BestOfSequence { generated_text, details: best } = self.clone().sequence(&answers[0]);
        let others = answers[1..].iter().map(|answer| self.clone().sequence(answer));
        GenerateResponse {
            generated_text,
            details: self.details.then(|| Details { best, best_of_sequences: others.collect() }),
        }
    }

    fn sequence(mut self, (output, summary): &(Output, Summary)) -> BestOfSequence {
        let tokens = output.tokens.iter().map(|generated| self.write(generated)).collect();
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

    /// These routes always ask for a token, so each output of a stream has exactly one.
    pub fn event(&mut self, output: &Output) -> StreamEvent {
        let generated = &output.tokens[0];
        let token = self.write(generated);
        StreamEvent {
            index: self.index,
            token,
            top_tokens: self.top_tokens(generated),
            generated_text: output.summary.map(|_| mem::take(&mut self.generated_text)),
            details: output.summary.filter(|_| self.details).map(|summary| StreamDetails {
                finish_reason: finish_reason(&summary),
                generated_tokens: summary.generated_tokens,
                seed: summary.seed,
                input_length: summary.prompt_tokens,
            }),
        }
    }

    /// `generated_text` is the tokens that are not special, joined: clients rebuild it that way.
    fn write(&mut self, generated: &GeneratedToken) -> Token {
        self.index += 1;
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
        let rest = output.prompt_scores.iter().map(|token| (token.id, Some(token.logprob)));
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

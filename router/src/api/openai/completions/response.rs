//! The choices of a completion, which have the same shape whole and as stream chunks.

use std::sync::Arc;

use serde::{Serialize, Serializer};
use utoipa::ToSchema;

use super::echo::Echo;
use crate::api::openai::responder::{ChoiceWriter, finish_reason};
use crate::api::openai::token_reports::{PromptReport, TokenReporter};
use crate::generation::Output;
use crate::protocol::Token;

// A choice of a response, or of a stream's chunk.
#[derive(Serialize, ToSchema)]
pub struct CompletionChoice {
    index: usize,
    text: String,
    logprobs: Option<CompletionLogprobs>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    #[serde(flatten)]
    prompt: PromptReport,
}

/// Four lists with an entry for each token.
#[derive(Default, Serialize, ToSchema)]
struct CompletionLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    #[schema(value_type = Vec<Option<HashMap<String, f32>>>)]
    top_logprobs: Vec<Option<TopLogprobs>>,
    text_offset: Vec<usize>,
}

/// A JSON object from token to log-probability, likeliest first.
struct TopLogprobs(Vec<(String, f32)>);

impl Serialize for TopLogprobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(token, logprob)| (token, logprob)))
    }
}

/// A writer of one completion choice.
#[derive(Clone)]
pub struct CompletionChoiceWriter {
    pub reporter: TokenReporter,
    /// How many alternatives to list for each token, or `None` if log-probabilities are not wanted.
    pub top_logprobs: Option<u32>,
    /// The prompt to echo. It is taken when the first text is written.
    pub echo: Option<Arc<Echo>>,
    /// The length of the echoed prompt, by which the generated tokens' offsets are shifted.
    pub echoed_characters: usize,
}

impl CompletionChoiceWriter {
    fn write(&mut self, index: usize, output: &Output) -> CompletionChoice {
        let echo = self.echo.take();
        let mut text = echo.as_ref().map_or_else(String::new, |echo| echo.text.clone());
        self.echoed_characters += text.chars().count();
        text += &output.text();
        let logprobs = self.top_logprobs.is_some().then(|| self.logprobs(echo.as_deref(), output));
        CompletionChoice {
            index,
            text,
            logprobs,
            finish_reason: finish_reason(output),
            token_ids: self.reporter.token_ids(output),
            prompt: self.reporter.prompt_report(output),
        }
    }

    fn logprobs(&self, echo: Option<&Echo>, output: &Output) -> CompletionLogprobs {
        let mut logprobs = CompletionLogprobs::default();
        let mut push = |id, scored: Option<&Token>, offset| {
            logprobs.tokens.push(self.token_text(id));
            logprobs.token_logprobs.push(scored.map(|token| token.logprob));
            logprobs.top_logprobs.push(scored.map(|token| self.top_logprobs(token)));
            logprobs.text_offset.push(offset);
        };
        if let Some(echo) = echo {
            // Nothing predicts the first token.
            push(echo.first_token, None, 0);
            for (token, &offset) in output.prompt_logprobs.iter().zip(&echo.offsets[1..]) {
                push(token.id, Some(token), offset);
            }
        }
        for generated in &output.tokens {
            push(generated.token.id, Some(&generated.token), self.echoed_characters + generated.offset);
        }
        logprobs
    }

    /// Lists the alternatives and the token itself. If two have the same text, only the likelier is kept.
    fn top_logprobs(&self, token: &Token) -> TopLogprobs {
        let alternatives =
            token.top.iter().take(self.top_logprobs.unwrap_or(0) as usize).map(|top| (top.id, top.logprob));
        let mut entries: Vec<(String, f32)> = Vec::new();
        for (id, logprob) in alternatives.chain([(token.id, token.logprob)]) {
            let token_text = self.token_text(id);
            if entries.iter().all(|(listed, _)| *listed != token_text) {
                entries.push((token_text, logprob));
            }
        }
        TopLogprobs(entries)
    }

    /// A token's text, or OpenAI's `bytes:\xe6\xb5` if it is not whole characters.
    fn token_text(&self, id: u32) -> String {
        if let Some(name) = self.reporter.token_name(id) {
            return name;
        }
        let bytes = self.reporter.vocabulary.bytes(id);
        str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), String::from)
    }
}

impl ChoiceWriter for CompletionChoiceWriter {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    type FullChoice = CompletionChoice;
    type Chunk = CompletionChoice;

    fn full_choice(&mut self, index: usize, output: &Output) -> CompletionChoice {
        self.write(index, output)
    }

    fn chunks(&mut self, index: usize, output: &Output) -> Vec<CompletionChoice> {
        let chunk = self.write(index, output);
        let is_empty =
            chunk.text.is_empty() && chunk.logprobs.is_none() && chunk.token_ids.is_none() && output.summary.is_none();
        if is_empty { Vec::new() } else { vec![chunk] }
    }
}

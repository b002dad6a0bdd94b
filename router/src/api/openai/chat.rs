//! `/v1/chat/completions`.

use std::mem;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::answer::{Answer, ChoiceWriter, finish_reason};
use super::messages::Messages;
use super::parameters::Parameters;
use crate::api::Server;
use crate::api::body::Body;
use crate::api::error::{ApiError, check_range};
use crate::chat::TemplateError;
use crate::generation::{Output, Slot};
use crate::limits::MAX_TOP_TOKENS;
use crate::text::Vocabulary;

#[derive(Deserialize)]
struct LogprobsRequest {
    logprobs: Option<bool>,
    top_logprobs: Option<u32>,
}

impl LogprobsRequest {
    /// How many alternatives to list, if log-probabilities are wanted at all.
    fn alternatives(&self) -> Result<Option<u32>, ApiError> {
        check_range("top_logprobs", self.top_logprobs, 0..=MAX_TOP_TOKENS)?;
        match (self.logprobs.unwrap_or(false), self.top_logprobs.unwrap_or(0)) {
            (true, count) => Ok(Some(count)),
            (false, 0) => Ok(None),
            (false, _) => Err(ApiError::invalid("top_logprobs", "needs `logprobs` to be true")),
        }
    }
}

pub fn start(server: &Server, slot: Slot, body: &Body) -> Result<Answer<Writer>, ApiError> {
    let parameters = Parameters::parse(body)?;
    let alternatives = body.parse::<LogprobsRequest>()?.alternatives()?;
    let options = parameters.options(1, alternatives)?;
    if options.max_new_tokens == Some(0) {
        let is_newer = body.get("max_completion_tokens").is_some();
        let parameter = if is_newer { "max_completion_tokens" } else { "max_tokens" };
        return Err(ApiError::invalid(parameter, "must be strictly positive"));
    }
    let conversation = body.parse::<Messages>()?.into_conversation()?;
    let prompt = server.template.as_ref().ok_or(TemplateError::Missing)?.render(conversation)?;
    let tokenizer = server.generator.tokenizer();
    let generations = server.generator.start(slot, &[tokenizer.encode(&prompt)?], &options)?;
    let writer =
        Writer { vocabulary: tokenizer.vocabulary().clone(), with_logprobs: alternatives.is_some(), has_opened: false };
    Ok(Answer::new(server, parameters, prompt.chars().count(), generations, vec![writer]))
}

#[derive(Serialize)]
pub struct Choice {
    index: usize,
    message: Message,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
struct Message {
    role: &'static str,
    content: String,
    refusal: (),
}

#[derive(Serialize)]
pub struct ChunkChoice {
    index: usize,
    delta: Delta,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
struct Delta {
    /// In the first chunk only: clients join the deltas' strings.
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: String,
}

#[derive(Serialize)]
struct Logprobs {
    content: Vec<TokenLogprobs>,
    refusal: (),
}

#[derive(Serialize)]
struct TokenLogprobs {
    #[serde(flatten)]
    chosen: Logprob,
    top_logprobs: Vec<Logprob>,
}

#[derive(Serialize)]
struct Logprob {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
}

#[derive(Clone)]
pub struct Writer {
    vocabulary: Arc<Vocabulary>,
    with_logprobs: bool,
    has_opened: bool,
}

impl Writer {
    fn logprobs(&self, output: &Output) -> Option<Logprobs> {
        let logprob = |id, logprob| Logprob {
            token: self.vocabulary.text(id).into_owned(),
            logprob,
            bytes: self.vocabulary.bytes(id).to_vec(),
        };
        let content = output.tokens.iter().map(|generated| TokenLogprobs {
            chosen: logprob(generated.token.id, generated.token.logprob),
            top_logprobs: generated.token.top.iter().map(|top| logprob(top.id, top.logprob)).collect(),
        });
        self.with_logprobs.then(|| Logprobs { content: content.collect(), refusal: () })
    }
}

impl ChoiceWriter for Writer {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    type Whole = Choice;
    type Chunk = ChunkChoice;

    fn whole(self, index: usize, output: Output) -> Choice {
        Choice {
            index,
            message: Message { role: "assistant", content: output.text(), refusal: () },
            logprobs: self.logprobs(&output),
            finish_reason: finish_reason(&output),
        }
    }

    fn chunks(&mut self, index: usize, output: Output) -> Vec<ChunkChoice> {
        let mut chunks = Vec::new();
        // The role has a chunk of its own, as at OpenAI, whose client would count a first chunk's
        // log-probabilities twice.
        if !mem::replace(&mut self.has_opened, true) {
            let delta = Delta { role: Some("assistant"), content: String::new() };
            chunks.push(ChunkChoice { index, delta, logprobs: None, finish_reason: None });
        }
        let delta = Delta { role: None, content: output.text() };
        let (logprobs, finish_reason) = (self.logprobs(&output), finish_reason(&output));
        if !delta.content.is_empty() || logprobs.is_some() || finish_reason.is_some() {
            chunks.push(ChunkChoice { index, delta, logprobs, finish_reason });
        }
        chunks
    }
}

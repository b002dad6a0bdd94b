//! `/v1/completions`.

use std::slice;
use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};

use super::answer::{Answer, ChoiceWriter, finish_reason};
use super::echo::Echo;
use super::parameters::Parameters;
use crate::api::Server;
use crate::api::body::Body;
use crate::api::error::{ApiError, check_range};
use crate::generation::{Output, Slot};
use crate::limits::{MAX_PROMPTS, MAX_TOP_TOKENS};
use crate::protocol::Token;
use crate::text::{Tokenizer, Vocabulary};

#[derive(Deserialize)]
struct CompletionRequest {
    prompt: Prompts,
    echo: Option<bool>,
    logprobs: Option<u32>,
    suffix: Option<String>,
}

impl CompletionRequest {
    fn check(&self) -> Result<(), ApiError> {
        if self.suffix.as_ref().is_some_and(|suffix| !suffix.is_empty()) {
            return Err(ApiError::unsupported("suffix").with_type("suffix not supported"));
        }
        let count = self.prompt.as_slice().len();
        if count > MAX_PROMPTS {
            let rule = format!("may list up to {MAX_PROMPTS} prompts. Given: {count}");
            return Err(ApiError::invalid("prompt", rule).with_type("batch size exceeded"));
        }
        check_range("logprobs", self.logprobs, 0..=MAX_TOP_TOKENS)
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Prompts {
    One(Prompt),
    Many(Vec<Prompt>),
}

impl Prompts {
    /// Never empty, since `[]` is read as one prompt of no ids.
    fn as_slice(&self) -> &[Prompt] {
        match self {
            Self::One(prompt) => slice::from_ref(prompt),
            Self::Many(prompts) => prompts,
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

impl Prompt {
    fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Ids(_) => None,
        }
    }

    /// Ids are taken as they are, with no BOS added.
    fn encode(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>, ApiError> {
        match self {
            Self::Text(text) if !text.is_empty() => Ok(tokenizer.encode_prompt(text, None)?),
            Self::Ids(ids) if !ids.is_empty() => Ok(ids.clone()),
            _ => Err(ApiError::invalid("prompt", "cannot be empty")),
        }
    }
}

pub fn start(server: &Server, slot: Slot, body: &Body) -> Result<Answer<Writer>, ApiError> {
    let parameters = Parameters::parse(body)?;
    let request: CompletionRequest = body.parse()?;
    request.check()?;
    let prompts = request.prompt.as_slice();
    let (echoes, with_logprobs) = (request.echo.unwrap_or(false), request.logprobs.is_some());
    let mut options = parameters.options(prompts.len(), request.logprobs)?;
    options.score_prompt = echoes && with_logprobs;

    let tokenizer = server.generator.tokenizer();
    let ids = prompts.iter().map(|prompt| prompt.encode(tokenizer)).collect::<Result<Vec<_>, _>>()?;
    let generations = server.generator.start(slot, &ids, &options)?;

    let vocabulary = tokenizer.vocabulary();
    let writers = prompts.iter().zip(&ids).map(|(prompt, ids)| Writer {
        vocabulary: vocabulary.clone(),
        with_logprobs,
        echo: echoes.then(|| Arc::new(Echo::new(vocabulary, prompt.text(), ids, options.keep_special))),
        echoed_characters: 0,
    });
    let characters = prompts.iter().filter_map(Prompt::text).map(|text| text.chars().count()).sum();
    Ok(Answer::new(server, parameters, characters, generations, writers.collect()))
}

#[derive(Serialize)]
pub struct Choice {
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
}

/// Four lists with an entry for each token.
#[derive(Default, Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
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

#[derive(Clone)]
pub struct Writer {
    vocabulary: Arc<Vocabulary>,
    with_logprobs: bool,
    /// The prompt, until it has been written.
    echo: Option<Arc<Echo>>,
    echoed_characters: usize,
}

impl Writer {
    fn write(&mut self, index: usize, output: &Output) -> Choice {
        let echo = self.echo.take();
        let mut text = echo.as_ref().map_or_else(String::new, |echo| echo.text.clone());
        self.echoed_characters += text.chars().count();
        text += &output.text();
        let logprobs = self.with_logprobs.then(|| self.logprobs(echo.as_deref(), output));
        Choice { index, text, logprobs, finish_reason: finish_reason(output) }
    }

    fn logprobs(&self, echo: Option<&Echo>, output: &Output) -> Logprobs {
        let mut logprobs = Logprobs::default();
        let mut push = |id, scored: Option<&Token>, offset| {
            logprobs.tokens.push(self.name(id));
            logprobs.token_logprobs.push(scored.map(|token| token.logprob));
            logprobs.top_logprobs.push(scored.map(|token| self.top_logprobs(token)));
            logprobs.text_offset.push(offset);
        };
        if let Some(echo) = echo {
            // Nothing predicts the first token.
            push(echo.first_token, None, 0);
            for (token, &offset) in output.prompt_scores.iter().zip(&echo.offsets[1..]) {
                push(token.id, Some(token), offset);
            }
        }
        for generated in &output.tokens {
            push(generated.token.id, Some(&generated.token), self.echoed_characters + generated.offset);
        }
        logprobs
    }

    /// The alternatives and the token itself. Of two that are written alike, the likelier stays.
    fn top_logprobs(&self, token: &Token) -> TopLogprobs {
        let alternatives = token.top.iter().map(|top| (top.id, top.logprob));
        let mut entries: Vec<(String, f32)> = Vec::new();
        for (id, logprob) in alternatives.chain([(token.id, token.logprob)]) {
            let name = self.name(id);
            if entries.iter().all(|(listed, _)| *listed != name) {
                entries.push((name, logprob));
            }
        }
        TopLogprobs(entries)
    }

    /// A token's text, or OpenAI's `bytes:\xe6\xb5` if it is not whole characters.
    fn name(&self, id: u32) -> String {
        let bytes = self.vocabulary.bytes(id);
        str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), String::from)
    }
}

impl ChoiceWriter for Writer {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    type Whole = Choice;
    type Chunk = Choice;

    fn whole(mut self, index: usize, output: Output) -> Choice {
        self.write(index, &output)
    }

    fn chunks(&mut self, index: usize, output: Output) -> Vec<Choice> {
        let chunk = self.write(index, &output);
        let is_empty = chunk.text.is_empty() && !self.with_logprobs && output.summary.is_none();
        if is_empty { Vec::new() } else { vec![chunk] }
    }
}

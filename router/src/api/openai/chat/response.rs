//! The choices of a chat completion, whole and as stream chunks.

use serde::Serialize;
use utoipa::ToSchema;

use crate::api::common::chat_plan::{AnswerParser, parse_output};
use crate::api::common::response::ids::unique_id;
use crate::api::openai::responder::{ChoiceWriter, finish_reason};
use crate::api::openai::token_reports::TokenReporter;
use crate::chat::{Segment, SegmentKind};
use crate::generation::Output;

// A choice of a response that is not streamed.
#[derive(Serialize, ToSchema)]
pub struct ChatChoice {
    index: usize,
    message: ChatReply,
    logprobs: Option<ChatLogprobs>,
    /// `stop`, `length` or `tool_calls`.
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

// A choice of a stream's chunk.
#[derive(Serialize, ToSchema)]
pub struct ChatChunkChoice {
    index: usize,
    delta: ChatReply,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

/// A message, or a piece of one. Clients join the pieces' strings, so names and ids come only once.
#[derive(Default, Serialize, ToSchema)]
struct ChatReply {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<String>,
    reasoning_content: Option<String>,
    /// The same as `reasoning_content`, under vLLM's name.
    reasoning: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_calls: Option<Vec<ChatCall>>,
    refusal: Option<&'static str>,
}

#[derive(Serialize, ToSchema)]
struct ChatCall {
    /// Present only in a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: ChatFunction,
}

#[derive(Serialize, ToSchema)]
struct ChatFunction {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// JSON text.
    arguments: String,
}

#[derive(Serialize, ToSchema)]
struct ChatLogprobs {
    content: Vec<ChosenLogprob>,
    refusal: Option<&'static str>,
}

#[derive(Serialize, ToSchema)]
struct ChosenLogprob {
    #[serde(flatten)]
    chosen: Logprob,
    top_logprobs: Vec<Logprob>,
}

#[derive(Serialize, ToSchema)]
struct Logprob {
    token: String,
    logprob: f32,
    #[schema(value_type = Vec<u32>)]
    bytes: Vec<u8>,
}

/// What a choice shows beside its answer.
#[derive(Clone)]
pub struct ChoiceExtras {
    pub include_reasoning: bool,
    /// How many alternatives to list for each token, or `None` if log-probabilities are not wanted.
    pub top_logprobs: Option<u32>,
    pub reporter: TokenReporter,
}

/// A writer of one chat choice, which it splits into reasoning, content and tool calls.
pub struct ChatChoiceWriter {
    parser: AnswerParser,
    extras: ChoiceExtras,
    has_sent_role: bool,
    num_calls_started: usize,
}

impl ChatChoiceWriter {
    pub fn new(parser: AnswerParser, extras: ChoiceExtras) -> Self {
        Self { parser, extras, has_sent_role: false, num_calls_started: 0 }
    }

    fn parse(&mut self, output: &Output) -> Vec<Segment> {
        let mut segments = parse_output(&mut self.parser, output);
        segments.retain(|segment| self.extras.include_reasoning || segment.kind != SegmentKind::Reasoning);
        segments
    }

    fn reply(&mut self, segments: Vec<Segment>, is_streaming: bool) -> ChatReply {
        let mut reply = ChatReply::default();
        for Segment { kind, text } in segments {
            match kind {
                SegmentKind::Reasoning => *reply.reasoning.get_or_insert_default() += &text,
                SegmentKind::Text => *reply.content.get_or_insert_default() += &text,
                SegmentKind::Call { index, name } => {
                    let is_new_call = index == self.num_calls_started;
                    self.num_calls_started = index + 1;
                    reply.tool_calls.get_or_insert_default().push(ChatCall {
                        index: is_streaming.then_some(index),
                        id: is_new_call.then(|| unique_id("call_")),
                        r#type: is_new_call.then_some("function"),
                        function: ChatFunction { name: is_new_call.then(|| name.to_string()), arguments: text },
                    });
                }
            }
        }
        // `content` is null only if the answer is tool calls, or in a stream, if it may yet turn out to be.
        let may_be_null = if is_streaming { self.parser.expects_calls() } else { self.parser.has_calls() };
        if !may_be_null {
            reply.content.get_or_insert_default();
        }
        ChatReply { reasoning_content: reply.reasoning.clone(), ..reply }
    }

    fn finish_reason(&self, output: &Output) -> Option<&'static str> {
        match finish_reason(output) {
            Some("stop") if self.parser.has_calls() => Some("tool_calls"),
            reason => reason,
        }
    }

    fn logprobs(&self, output: &Output) -> Option<ChatLogprobs> {
        let num_top = self.extras.top_logprobs? as usize;
        let reporter = &self.extras.reporter;
        let logprob = |id, logprob| Logprob {
            token: reporter.token_name(id).unwrap_or_else(|| reporter.vocabulary.text(id).into_owned()),
            logprob,
            bytes: reporter.vocabulary.bytes(id).to_vec(),
        };
        let content = output.tokens.iter().map(|generated| ChosenLogprob {
            chosen: logprob(generated.token.id, generated.token.logprob),
            top_logprobs: generated.token.top.iter().take(num_top).map(|top| logprob(top.id, top.logprob)).collect(),
        });
        Some(ChatLogprobs { content: content.collect(), refusal: None })
    }
}

impl ChoiceWriter for ChatChoiceWriter {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    type FullChoice = ChatChoice;
    type Chunk = ChatChunkChoice;

    fn full_choice(&mut self, index: usize, output: &Output) -> ChatChoice {
        let segments = self.parse(output);
        let message = ChatReply { role: Some("assistant"), ..self.reply(segments, false) };
        ChatChoice {
            index,
            message,
            logprobs: self.logprobs(output),
            finish_reason: self.finish_reason(output),
            token_ids: self.extras.reporter.token_ids(output),
        }
    }

    fn chunks(&mut self, index: usize, output: &Output) -> Vec<ChatChunkChoice> {
        let mut chunks = Vec::new();
        // The role has a chunk of its own, as at OpenAI. Its client would count a first chunk's log-probabilities
        // twice.
        if !self.has_sent_role {
            self.has_sent_role = true;
            let delta = ChatReply { role: Some("assistant"), ..self.reply(Vec::new(), true) };
            chunks.push(ChatChunkChoice { index, delta, logprobs: None, finish_reason: None, token_ids: None });
        }
        let segments = self.parse(output);
        let logprobs = self.logprobs(output);
        let finish_reason = self.finish_reason(output);
        let token_ids = self.extras.reporter.token_ids(output);
        if !segments.is_empty() || logprobs.is_some() || token_ids.is_some() || finish_reason.is_some() {
            chunks.push(ChatChunkChoice {
                index,
                delta: self.reply(segments, true),
                logprobs,
                finish_reason,
                token_ids,
            });
        }
        chunks
    }

    fn reasoning_tokens(&self) -> usize {
        self.parser.reasoning_tokens()
    }
}

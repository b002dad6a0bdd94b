//! The choices of a chat completion, whole and as stream chunks.

use serde::Serialize;
use utoipa::ToSchema;

use crate::api::common::answer_parser::AnswerParser;
use crate::api::common::request::tools::{ClientTools, ToolKind};
use crate::api::common::response::custom_input::CustomInputDecoder;
use crate::api::common::response::ids::call_id;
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
    #[serde(skip_serializing_if = "Option::is_none")]
    function: Option<ChatFunction>,
    #[serde(skip_serializing_if = "Option::is_none")]
    custom: Option<ChatCustomCall>,
}

#[derive(Serialize, ToSchema)]
struct ChatCustomCall {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    input: String,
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
    tools: ClientTools,
    /// The decoder for the last call, if that is to a custom tool and may not have ended.
    custom_input: Option<CustomInputDecoder>,
}

impl ChatChoiceWriter {
    pub fn new(parser: AnswerParser, tools: ClientTools, extras: ChoiceExtras) -> Self {
        Self { parser, extras, has_sent_role: false, num_calls_started: 0, tools, custom_input: None }
    }

    fn parse(&mut self, output: &Output) -> Vec<Segment> {
        let mut segments = self.parser.parse(output);
        segments.retain(|segment| self.extras.include_reasoning || segment.kind != SegmentKind::Reasoning);
        segments
    }

    fn reply(&mut self, segments: Vec<Segment>, is_streaming: bool, has_ended: bool) -> ChatReply {
        let mut reply = ChatReply::default();
        for Segment { kind, text } in segments {
            match kind {
                SegmentKind::Reasoning => *reply.reasoning.get_or_insert_default() += &text,
                SegmentKind::Text => *reply.content.get_or_insert_default() += &text,
                SegmentKind::Call { index, name } => {
                    let is_new_call = index == self.num_calls_started;
                    if is_new_call {
                        self.finish_custom_call(&mut reply, is_streaming);
                        self.num_calls_started += 1;
                        self.custom_input = (self.tools.called(&name).kind == ToolKind::Custom).then(Default::default);
                    }
                    let call = self.call(is_streaming.then_some(index), is_new_call.then(|| name.to_string()), text);
                    reply.tool_calls.get_or_insert_default().push(call);
                }
            }
        }
        if has_ended {
            self.finish_custom_call(&mut reply, is_streaming);
        }
        // `content` is null only if the answer is tool calls, or in a stream, if it may yet turn out to be.
        let may_be_null = if is_streaming { self.parser.expects_calls() } else { self.parser.has_calls() };
        if !may_be_null {
            reply.content.get_or_insert_default();
        }
        ChatReply { reasoning_content: reply.reasoning.clone(), ..reply }
    }

    /// Writes a piece of the last call. Only its first piece has a `name`.
    fn call(&mut self, index: Option<usize>, name: Option<String>, arguments: String) -> ChatCall {
        let id = name.is_some().then(|| call_id("call_", self.parser.id_stem(), self.num_calls_started - 1));
        let r#type = name.is_some().then_some(if self.custom_input.is_some() { "custom" } else { "function" });
        let (function, custom) = match &mut self.custom_input {
            Some(decoder) => (None, Some(ChatCustomCall { name, input: decoder.push(&arguments) })),
            None => (Some(ChatFunction { name, arguments }), None),
        };
        ChatCall { index, id, r#type, function, custom }
    }

    /// Adds what the decoder has held back of the last call's input.
    fn finish_custom_call(&mut self, reply: &mut ChatReply, is_streaming: bool) {
        let held_back = self.custom_input.take().map(CustomInputDecoder::finish);
        let Some(input) = held_back.filter(|input| !input.is_empty()) else { return };
        let calls = reply.tool_calls.get_or_insert_default();
        match calls.last_mut().and_then(|call| call.custom.as_mut()) {
            Some(piece) => piece.input += &input,
            None => calls.push(ChatCall {
                index: is_streaming.then_some(self.num_calls_started - 1),
                id: None,
                r#type: None,
                function: None,
                custom: Some(ChatCustomCall { name: None, input }),
            }),
        }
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
        let message = ChatReply { role: Some("assistant"), ..self.reply(segments, false, true) };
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
            let delta = ChatReply { role: Some("assistant"), ..self.reply(Vec::new(), true, false) };
            chunks.push(ChatChunkChoice { index, delta, logprobs: None, finish_reason: None, token_ids: None });
        }
        let segments = self.parse(output);
        let logprobs = self.logprobs(output);
        let finish_reason = self.finish_reason(output);
        let token_ids = self.extras.reporter.token_ids(output);
        if !segments.is_empty() || logprobs.is_some() || token_ids.is_some() || finish_reason.is_some() {
            chunks.push(ChatChunkChoice {
                index,
                delta: self.reply(segments, true, finish_reason.is_some()),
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

//! Anthropic's `context_management`, which clears old reasoning and old tool results from the prompt.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::api::common::error::ApiError;
use crate::api::common::request::content::{ObjectReader, TypedObject};
use crate::chat::{Conversation, Message};

const CLEARED_RESULT: &str = "[This tool result was cleared to save context]";

// These are Anthropic's defaults.
const DEFAULT_THINKING_TURNS: usize = 1;
const DEFAULT_TOOL_USES: usize = 3;
const DEFAULT_TRIGGER_TOKENS: usize = 100_000;

/// Each edit renders and tokenises the prompt, so their number is bounded. Anthropic takes one of each type.
const MAX_EDITS: usize = 3;

// The field of a request that edits its conversation.
#[derive(Deserialize, ToSchema)]
pub struct ContextManagementField {
    pub context_management: Option<ContextManagement>,
}

// The edits to make before the prompt is rendered.
#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an object")]
pub struct ContextManagement {
    /// `clear_thinking_20251015` and `clear_tool_uses_20250919` are applied. Compaction is left to the client.
    edits: Option<Vec<TypedObject>>,
}

/// Counts the tokens of a conversation's prompt.
type TokenCounter<'a> = &'a dyn Fn(Conversation) -> Result<usize, ApiError>;

impl ContextManagement {
    /// Edits the conversation, and returns the response's `applied_edits`.
    pub fn apply(self, conversation: &mut Conversation, count_tokens: TokenCounter) -> Result<Vec<Value>, ApiError> {
        const PATH: &str = "context_management.edits";
        let edits = ObjectReader::list(self.edits.unwrap_or_default(), PATH);
        if edits.len() > MAX_EDITS {
            return Err(ApiError::invalid(PATH, format_args!("supports up to {MAX_EDITS} entries")));
        }
        let mut applied = Vec::new();
        for edit in edits {
            applied.extend(match edit.r#type.rsplit_once('_') {
                Some(("clear_thinking", _)) => clear_thinking(edit, conversation, count_tokens)?,
                Some(("clear_tool_uses", _)) => clear_tool_uses(edit, conversation, count_tokens)?,
                _ => None,
            });
        }
        Ok(applied)
    }
}

/// Clears the reasoning of all but the last turns. A turn runs from one user's message to the next, through any tool
/// calls.
fn clear_thinking(
    mut edit: ObjectReader,
    conversation: &mut Conversation,
    count_tokens: TokenCounter,
) -> Result<Option<Value>, ApiError> {
    if edit.peek("keep").is_some_and(|keep| keep == "all" || keep["type"] == "all") {
        return Ok(None);
    }
    let num_kept = amount(&mut edit, "keep")?.unwrap_or(DEFAULT_THINKING_TURNS);
    let mut edited = conversation.clone();
    // Text that comes with a tool's result, such as a reminder, does not start a turn.
    let turns = edited.messages.chunk_by_mut(|previous, next| next.role != "user" || previous.role == "tool");
    let with_reasoning = turns.filter(|turn| turn.iter().any(|message| message.reasoning.is_some()));
    let mut num_cleared = 0;
    for turn in with_reasoning.rev().skip(num_kept) {
        turn.iter_mut().for_each(|message| message.reasoning = None);
        num_cleared += 1;
    }
    if num_cleared == 0 {
        return Ok(None);
    }
    let cleared_tokens = count_tokens(conversation.clone())?.saturating_sub(count_tokens(edited.clone())?);
    *conversation = edited;
    Ok(Some(
        json!({"type": edit.r#type, "cleared_thinking_turns": num_cleared, "cleared_input_tokens": cleared_tokens}),
    ))
}

/// Replaces all but the last tool results with a note, once the conversation has passed the edit's `trigger`.
fn clear_tool_uses(
    mut edit: ObjectReader,
    conversation: &mut Conversation,
    count_tokens: TokenCounter,
) -> Result<Option<Value>, ApiError> {
    let counts_uses = edit.peek("trigger").is_some_and(|trigger| trigger["type"] == "tool_uses");
    let trigger = amount(&mut edit, "trigger")?.unwrap_or(DEFAULT_TRIGGER_TOKENS);
    let min_cleared_tokens = amount(&mut edit, "clear_at_least")?.unwrap_or(0);
    let mut edited = conversation.clone();
    let num_cleared = ToolUseFilter::read(&mut edit)?.clear(&mut edited.messages);
    let num_uses: usize = conversation.messages.iter().map(|message| message.calls.len()).sum();
    if num_cleared == 0 || (counts_uses && num_uses <= trigger) {
        return Ok(None);
    }
    let num_tokens = count_tokens(conversation.clone())?;
    if !counts_uses && num_tokens <= trigger {
        return Ok(None);
    }
    let cleared_tokens = num_tokens.saturating_sub(count_tokens(edited.clone())?);
    if cleared_tokens < min_cleared_tokens {
        return Ok(None);
    }
    *conversation = edited;
    Ok(Some(json!({"type": edit.r#type, "cleared_tool_uses": num_cleared, "cleared_input_tokens": cleared_tokens})))
}

/// The settings that say which tool uses are cleared.
struct ToolUseFilter {
    num_kept: usize,
    excluded_tools: HashSet<String>,
    cleared_inputs: ClearedInputs,
}

/// The tools whose calls lose their arguments along with their results.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected true, false or a list of tools' names")]
enum ClearedInputs {
    All(bool),
    Of(HashSet<String>),
}

impl ToolUseFilter {
    fn read(edit: &mut ObjectReader) -> Result<Self, ApiError> {
        Ok(Self {
            num_kept: amount(edit, "keep")?.unwrap_or(DEFAULT_TOOL_USES),
            excluded_tools: edit.optional("exclude_tools")?.unwrap_or_default(),
            cleared_inputs: edit.optional("clear_tool_inputs")?.unwrap_or(ClearedInputs::All(false)),
        })
    }

    /// Returns the number of tool uses that it cleared.
    fn clear(&self, messages: &mut [Message]) -> usize {
        let num_uses: usize = messages.iter().map(|message| message.calls.len()).sum();
        let mut is_old = (0..num_uses).rev().map(|num_later| num_later >= self.num_kept);
        // Some providers use the same ids in every turn, so a result belongs to the latest call with its id.
        let mut is_cleared_by_id = HashMap::new();
        let mut num_cleared = 0;
        for message in messages {
            for (call, is_old) in message.calls.iter_mut().zip(&mut is_old) {
                let is_cleared = is_old && !self.excluded_tools.contains(&call.name);
                if is_cleared && self.clears_input_of(&call.name) {
                    call.arguments = json!({});
                }
                num_cleared += usize::from(is_cleared);
                is_cleared_by_id.insert(call.id.clone(), is_cleared);
            }
            if message.role == "tool" && is_cleared_by_id.get(&message.call_id) == Some(&true) {
                message.content = CLEARED_RESULT.into();
            }
        }
        num_cleared
    }

    fn clears_input_of(&self, tool: &str) -> bool {
        match &self.cleared_inputs {
            ClearedInputs::All(clears) => *clears,
            ClearedInputs::Of(names) => names.contains(tool),
        }
    }
}

/// Reads the count in a field such as `"keep": {"type": "tool_uses", "value": 3}`.
fn amount(edit: &mut ObjectReader, name: &str) -> Result<Option<usize>, ApiError> {
    edit.object(name)?.map(|mut amount| amount.required("value")).transpose()
}

//! Writes the model's earlier tool calls back into the prompt as it wrote them, so that they hit the prefix cache.
//!
//! A client sends calls back as data. That loses the white space around them, and Anthropic's API also loses the
//! spelling of their JSON. A call may hold a whole file, which one space out of place would have the server prefill
//! again. So the router remembers the text of recent calls. One that it has forgotten is written in the usual form.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard};

use lru::LruCache;

use super::conversation::{Conversation, Tool, ToolCall};
use super::parser::{Segment, SegmentKind};
use super::tools::ToolSyntax;

/// This holds the calls of millions of generated tokens, which is more than a KV cache does.
const MAX_BYTES: usize = 32 * 1024 * 1024;
/// The bytes that a call takes beside its text, roughly.
const CALL_BYTES: usize = 256;

/// The calls of one answer.
struct WrittenCalls {
    /// The model's text, from the white space before the first call.
    text: String,
    /// The calls, with their arguments as JSON text.
    calls: Vec<ToolCall>,
}

impl WrittenCalls {
    fn num_bytes(&self) -> usize {
        // The arguments take about as much again as the text.
        2 * self.text.len() + CALL_BYTES * self.calls.len()
    }
}

struct Entries {
    by_key: LruCache<String, Arc<WrittenCalls>>,
    num_bytes: usize,
}

/// Recent answers' calls, by the random part of the first call's id, which follows its last underscore.
pub struct CallCache(Mutex<Entries>);

impl Default for CallCache {
    fn default() -> Self {
        Self(Mutex::new(Entries { by_key: LruCache::unbounded(), num_bytes: 0 }))
    }
}

impl CallCache {
    /// Remembers an answer's calls. `segments` has one segment for each.
    pub fn insert(&self, key: String, text: &str, segments: Vec<Segment>) {
        let call = |Segment { kind, text }| match kind {
            SegmentKind::Call { name, .. } => {
                Some(ToolCall { id: None, name: name.to_string(), arguments: text.into() })
            }
            _ => None,
        };
        let calls = segments.into_iter().filter_map(call).collect();
        let written = WrittenCalls { text: text.into(), calls };
        let mut entries = self.lock();
        entries.num_bytes += written.num_bytes();
        entries.by_key.put(key, Arc::new(written));
        while entries.num_bytes > MAX_BYTES
            && let Some((_, oldest)) = entries.by_key.pop_lru()
        {
            entries.num_bytes -= oldest.num_bytes();
        }
    }

    /// Gives each message the text of its calls, if they are remembered and the client has not changed them. An
    /// argument that it has added with its schema's default, as Claude Code does, is no change.
    ///
    /// `answer_markup` is the markup that is tokenised as such in that text. Arguments that spell any are left in the
    /// usual form, in which they stay text.
    pub fn recall(&self, conversation: &mut Conversation, answer_markup: &[String]) {
        let tools = conversation.tools.as_ref().map_or(&[][..], |tools| &tools.offered);
        // Each entry is used once, so that a short request cannot cost a long answer's work many times over.
        let mut seen = HashSet::new();
        for message in &mut conversation.messages {
            let key = message.calls.first().and_then(|call| call.id.as_deref()?.rsplit('_').next());
            let key = key.filter(|key| seen.insert(key.to_string()));
            let Some(written) = key.and_then(|key| self.lock().by_key.get(key).cloned()) else { continue };
            let is_usable = |(sent, written): (&ToolCall, &ToolCall)| {
                let spells_markup = answer_markup.iter().any(|markup| written.arguments_text().contains(markup));
                !spells_markup && is_same_call(sent, written, tools)
            };
            if message.calls.len() == written.calls.len() && message.calls.iter().zip(&written.calls).all(is_usable) {
                for (sent, written) in message.calls.iter_mut().zip(&written.calls) {
                    sent.arguments = written.arguments.clone();
                }
                message.calls_text = Some(written.text.clone());
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().expect("nothing panics while it holds the lock")
    }
}

fn is_same_call(sent: &ToolCall, written: &ToolCall, tools: &[Tool]) -> bool {
    let (Some(mut arguments), Some(original)) = (sent.arguments_object(), written.arguments_object()) else {
        return false;
    };
    let schema = tools.iter().find(|tool| tool.name == sent.name).and_then(Tool::parameters);
    let default_of = |key: &str| schema?.get("properties")?.get(key)?.get("default");
    arguments.retain(|key, value| original.contains_key(key) || default_of(key) != Some(value));
    sent.name == written.name && arguments == original
}

/// Replaces the calls in a rendered prompt with the model's own text of them, for each message that has that text.
pub fn write_back(prompt: String, conversation: &Conversation, syntax: &dyn ToolSyntax) -> String {
    if conversation.messages.iter().all(|message| message.calls_text.is_none()) {
        return prompt;
    }
    let mut rewritten = String::with_capacity(prompt.len());
    let mut rest = prompt.as_str();
    for message in conversation.messages.iter().filter(|message| !message.calls.is_empty()) {
        let usual = syntax.write_history(&message.calls);
        // A template that writes one message's calls in a way of its own is left alone from there on.
        let Some((before, after)) = rest.split_once(&usual) else { break };
        rewritten.extend(match &message.calls_text {
            None => [before, &usual],
            // With no text before the calls, any white space there is the template's.
            Some(text) if message.content.is_empty() && !syntax.follows_blank_line() => [before, text.trim_start()],
            Some(text) => [before.trim_end(), text],
        });
        rest = after;
    }
    rewritten + rest
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::chat::Message;

    #[test]
    fn the_calls_that_were_used_least_recently_are_forgotten() {
        let cache = CallCache::default();
        let insert = |key: &str| {
            let call = Segment { kind: SegmentKind::Call { index: 0, name: "f".into() }, text: "{}".into() };
            cache.insert(key.into(), &" ".repeat(MAX_BYTES / 5), vec![call]);
        };
        let recalls = |key: &str| {
            let call = ToolCall { id: Some(format!("call_{key}")), name: "f".into(), arguments: json!({}) };
            let messages = vec![Message { calls: vec![call], ..Message::new("assistant", "") }];
            let mut conversation = Conversation { messages, ..Default::default() };
            cache.recall(&mut conversation, &[]);
            conversation.messages[0].calls_text.is_some()
        };
        insert("a");
        insert("b");
        assert!(recalls("a"));
        insert("c");
        assert_eq!(["a", "b", "c"].map(recalls), [true, false, true]);
    }
}

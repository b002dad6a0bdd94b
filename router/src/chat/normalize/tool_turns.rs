//! Orders tool results, and writes as text the calls and results that a prompt format cannot hold.

use std::collections::HashMap;
use std::mem;

use super::{Origin, Turn, TurnRules, append};
use crate::chat::conversation::Message;
use crate::chat::tools::ToolSyntax;

/// Puts the results that follow each answer in the order of its calls, and leaves other messages in place.
///
/// An agent sends results as its tools finish. In a prompt with no ids, only the order tells the model which call a
/// result answers.
pub(super) fn sort_results(messages: &mut [Message]) {
    for round in messages.chunk_by_mut(|_, next| next.role != "assistant") {
        let (answer, rest) = round.split_first_mut().expect("a chunk is never empty");
        let calls = answer.calls.iter().enumerate();
        let positions: HashMap<_, _> = calls.filter_map(|(index, call)| Some((call.id.as_deref()?, index))).collect();
        let mut slots: Vec<_> = rest.iter_mut().filter(|message| message.role == "tool").collect();
        let mut results: Vec<_> = slots.iter_mut().map(|slot| mem::take(*slot)).collect();
        results.sort_by_key(|result| result.call_id.as_deref().and_then(|id| positions.get(id)).map_or(0, |&at| at));
        for (slot, result) in slots.into_iter().zip(results) {
            *slot = result;
        }
    }
}

pub(super) fn rewrite(turns: &mut [Turn], rules: &TurnRules, syntax: &dyn ToolSyntax) {
    // True while only results have followed a message that still has its calls.
    let mut follows_calls = false;
    for index in 0..turns.len() {
        let next = turns.get(index + 1);
        let is_unanswered = next.is_some_and(|next| !next.is("tool"));
        let joins_next = !rules.repeated_assistants && next.is_some_and(|next| next.is("assistant"));
        let turn = &mut turns[index];
        if !turn.is("tool") {
            if joins_next || !holds_calls(&turn.message, is_unanswered, rules) {
                write_calls_as_text(&mut turn.message, syntax);
            }
            follows_calls = !turn.message.calls.is_empty();
        } else if !rules.results || !(follows_calls || rules.unmatched_results) {
            let content = format!("<tool_response>\n{}\n</tool_response>", turn.message.content);
            *turn = Turn::as_user(content, Origin::Result);
        }
    }
}

fn holds_calls(message: &Message, is_unanswered: bool, rules: &TurnRules) -> bool {
    rules.calls
        && message.role == "assistant"
        && (rules.parallel_calls || message.calls.len() == 1)
        && (rules.calls_with_text || message.content.is_empty())
        && (rules.unanswered_calls || !is_unanswered)
        && (rules.malformed_arguments || message.calls.iter().all(|call| call.arguments_object().is_some()))
}

fn write_calls_as_text(message: &mut Message, syntax: &dyn ToolSyntax) {
    let calls = mem::take(&mut message.calls);
    if !calls.is_empty() {
        append(&mut message.content, syntax.gap_after_text(), &syntax.write_history(&calls));
    }
}

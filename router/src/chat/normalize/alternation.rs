//! Joins neighbouring messages, for prompt formats in which the user and the assistant must take turns.

use super::{Origin, Turn, TurnRules, append};
use crate::chat::conversation::Message;

pub(super) fn join(turns: Vec<Turn>, rules: &TurnRules) -> Vec<Message> {
    let mut joined: Vec<Turn> = Vec::new();
    for turn in turns.into_iter().filter(|turn| rules.empty_answers || !is_empty_answer(turn)) {
        match joined.last_mut() {
            Some(last) if must_join(last, &turn, rules) => absorb(last, turn),
            _ => joined.push(turn),
        }
    }
    let first = joined.iter().take_while(|turn| turn.is("system")).count();
    let starts_out_of_turn = joined.get(first).is_some_and(|turn| turn.is("assistant") || turn.is("tool"));
    let lacks_user = joined.iter().all(|turn| !turn.is("user"));
    let mut messages: Vec<_> = joined.into_iter().map(|turn| turn.message).collect();
    if (starts_out_of_turn && !rules.assistant_first) || (lacks_user && !rules.no_user) {
        messages.insert(first, Message::new("user", ""));
    }
    messages
}

fn is_empty_answer(turn: &Turn) -> bool {
    turn.is("assistant") && turn.message.content.is_empty() && turn.message.calls.is_empty()
}

fn must_join(last: &Turn, next: &Turn, rules: &TurnRules) -> bool {
    match (last.message.role.as_str(), next.message.role.as_str()) {
        ("user", "user") => !rules.repeated_users || last.origin != Origin::Client || next.origin != Origin::Client,
        ("assistant", "assistant") => !rules.repeated_assistants,
        ("tool", "user") => !rules.user_after_result || (next.origin == Origin::System && !rules.user_keeps_tool_loop),
        _ => false,
    }
}

fn absorb(last: &mut Turn, Turn { message: next, origin }: Turn) {
    let gap = if last.origin == Origin::Result { "\n" } else { "\n\n" };
    append(&mut last.message.content, gap, &next.content);
    if let Some(reasoning) = next.reasoning {
        append(last.message.reasoning.get_or_insert_default(), "\n\n", &reasoning);
    }
    last.message.calls.extend(next.calls);
    last.origin = origin;
}

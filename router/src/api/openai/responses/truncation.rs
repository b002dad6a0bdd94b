//! `"truncation": "auto"`, which drops a conversation's oldest turns when it does not fit the context.

use std::mem;

use crate::api::common::error::{ApiError, ErrorKind};
use crate::api::common::server::Server;
use crate::chat::{Conversation, Message};
use crate::generation::Overflow;

/// Truncation frees up to this part of the context for the answer.
const ANSWER_SHARE: usize = 4;

/// Drops as few turns as leave room for the answer, if the conversation does not fit as it is.
///
/// The opening instructions stay, and so does the user's last message before the cut. A call and its results go
/// together. If even the last turn is too long, it is left for validation to refuse.
pub fn truncate(
    server: &Server,
    conversation: &mut Conversation,
    max_output_tokens: Option<usize>,
) -> Result<(), ApiError> {
    let limits = server.info.token_limits();
    let max_room = limits.total / ANSWER_SHARE;
    let answer_tokens = max_output_tokens.unwrap_or(max_room);
    let max_length = Overflow::max_prompt_length(limits, answer_tokens).min(limits.input);
    if fits(server, conversation.clone(), max_length)? {
        return Ok(());
    }
    let target_length = max_length.min(limits.total - answer_tokens.min(max_room));

    let messages = mem::take(&mut conversation.messages);
    let is_instruction = |message: &&Message| matches!(message.role.as_str(), "system" | "developer");
    let num_instructions = messages.iter().take_while(is_instruction).count();
    let (instructions, turns) = messages.split_at(num_instructions);
    let kept_from = |cut: usize| -> Vec<Message> {
        let opens_with_answer = turns.get(cut).is_some_and(|first| first.role == "assistant");
        let question = turns[..cut].iter().rfind(|message| opens_with_answer && message.role == "user");
        instructions.iter().chain(question).chain(&turns[cut..]).cloned().collect()
    };

    // A binary search finds the first cut that fits, since each try renders and tokenises a prompt.
    let can_open = |&cut: &usize| cut == 0 || matches!(turns[cut].role.as_str(), "user" | "assistant");
    let cuts = Vec::from_iter((0..turns.len().max(1)).filter(can_open));
    let (mut low, mut high) = (0, cuts.len() - 1);
    while low < high {
        let middle = (low + high) / 2;
        let candidate = Conversation { messages: kept_from(cuts[middle]), ..conversation.clone() };
        if fits(server, candidate, target_length)? {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    conversation.messages = kept_from(cuts[low]);
    Ok(())
}

/// True if the conversation's prompt has at most `max_length` tokens.
fn fits(server: &Server, conversation: Conversation, max_length: usize) -> Result<bool, ApiError> {
    let tokenizer = server.generator.tokenizer();
    let prompt = server.chat.prompt(conversation, tokenizer)?;
    match server.check_prompt_length(&prompt.text) {
        Ok(()) => Ok(prompt.ids(tokenizer)?.len() <= max_length),
        Err(error) if error.kind == ErrorKind::TooLong => Ok(false),
        Err(error) => Err(error),
    }
}

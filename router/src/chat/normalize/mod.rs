//! The normaliser, which rewrites any conversation as turns that a model's prompt format can hold.
//!
//! Agents send what chat templates were not written for: system messages in mid-conversation, two user messages in a
//! row, a user's text right after a tool result. A template may drop such a message, move it, or raise an error.
//!
//! A message is rewritten only if its format needs that, so an ordinary conversation keeps the prompt that transformers
//! gives it. No rewrite reaches back past an assistant's message, so a turn's prompt extends that of the turn before.

mod alternation;
mod system;
mod tool_turns;

pub use self::system::SystemRole;
use super::conversation::Message;
use super::tools::ToolSyntax;

/// What a prompt format can hold. Each field's comment says what is done where it cannot.
#[derive(Clone, Copy, Debug)]
pub struct TurnRules {
    pub system_role: SystemRole,
    /// An assistant's tool calls. Otherwise they are written into its text, in the model's syntax.
    pub calls: bool,
    /// Several calls in one message. Otherwise they are written as text, as are those of the next three fields.
    pub parallel_calls: bool,
    /// Calls in a message that also has text.
    pub calls_with_text: bool,
    /// Calls that no result follows.
    pub unanswered_calls: bool,
    /// Calls whose arguments are not a JSON object.
    pub malformed_arguments: bool,
    /// The `tool` role. Otherwise a result goes into the user's turn.
    pub results: bool,
    /// A result's call id. Otherwise results are put in the order of their calls.
    pub result_ids: bool,
    /// A result that follows no call. Otherwise it goes into the user's turn.
    pub unmatched_results: bool,
    /// A user's message right after a result. Otherwise it is appended to the result.
    pub user_after_result: bool,
    /// The same, with the earlier turns and their reasoning rendered as before. Otherwise a late system message is
    /// appended to the result, because a user's turn would end the tool loop and miss the prefix cache.
    pub user_keeps_tool_loop: bool,
    /// Two user messages in a row. Otherwise they are joined.
    pub repeated_users: bool,
    /// Two assistant messages in a row. Otherwise they are joined.
    pub repeated_assistants: bool,
    /// An assistant's message with neither text nor calls. Otherwise it is left out.
    pub empty_answers: bool,
    /// A first turn that is not the user's. Otherwise an empty user message comes before it.
    pub assistant_first: bool,
    /// A conversation with no user message. Otherwise an empty one is added.
    pub no_user: bool,
}

impl TurnRules {
    /// A format that holds everything.
    pub const ANY: Self = Self::uniform(true, SystemRole::Anywhere);
    /// A format that holds only a user's and an assistant's text, in turn.
    pub const PLAIN: Self = Self::uniform(false, SystemRole::Nowhere);

    const fn uniform(holds: bool, system_role: SystemRole) -> Self {
        Self {
            system_role,
            calls: holds,
            parallel_calls: holds,
            calls_with_text: holds,
            unanswered_calls: holds,
            malformed_arguments: holds,
            results: holds,
            result_ids: holds,
            unmatched_results: holds,
            user_after_result: holds,
            user_keeps_tool_loop: holds,
            repeated_users: holds,
            repeated_assistants: holds,
            empty_answers: holds,
            assistant_first: holds,
            no_user: holds,
        }
    }
}

/// Where a message came from, which decides whether it is joined to its neighbour.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    /// It has the role that the client gave it.
    Client,
    /// It was a system message, and is now the user's.
    System,
    /// It was a tool result, and is now the user's.
    Result,
}

struct Turn {
    message: Message,
    origin: Origin,
}

impl Turn {
    fn unchanged(message: Message) -> Self {
        Self { message, origin: Origin::Client }
    }

    fn as_user(content: String, origin: Origin) -> Self {
        Self { message: Message::new("user", content), origin }
    }

    fn is(&self, role: &str) -> bool {
        self.message.role == role
    }
}

/// Rewrites `messages` to fit `rules`. `syntax` writes the calls that become text.
pub fn normalize(mut messages: Vec<Message>, rules: &TurnRules, syntax: &dyn ToolSyntax) -> Vec<Message> {
    if !rules.result_ids {
        tool_turns::sort_results(&mut messages);
    }
    let mut turns = system::place(messages, rules.system_role);
    tool_turns::rewrite(&mut turns, rules, syntax);
    alternation::join(turns, rules)
}

/// Appends `addition` to `text`, with `gap` between them unless either is empty.
pub fn append(text: &mut String, gap: &str, addition: &str) {
    if !text.is_empty() && !addition.is_empty() {
        text.push_str(gap);
    }
    text.push_str(addition);
}

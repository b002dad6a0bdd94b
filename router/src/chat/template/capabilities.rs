//! What a chat template supports, as found by rendering probes at start-up.
//!
//! The search starts from plain alternating text, which every template takes. It then hands one feature at a time back
//! to the template, and keeps the change if no probe loses or moves anything.

use super::call_form::CallForm;
use super::probes::Prober;
use crate::chat::normalize::{SystemRole, TurnRules};
use crate::chat::tools::ToolSyntax;

/// The form in which a template must be given a conversation for it to render all of it.
#[derive(Clone, Copy)]
pub struct Capabilities {
    pub turns: TurnRules,
    pub tool_list: ToolList,
    pub call_form: CallForm,
    /// True if the template drops the text that comes with calls, so that `CallTexts` must put it back.
    pub inserts_call_text: bool,
    /// The syntax in which the model writes tool calls.
    pub syntax: &'static dyn ToolSyntax,
}

/// How the tools reach the prompt.
#[derive(Clone, Copy, PartialEq)]
pub enum ToolList {
    /// The template lists them.
    AsGiven,
    /// The template lists them, if each has a description and parameters.
    Completed,
    /// The router describes them in the system prompt.
    InSystemPrompt,
}

/// A change that leaves more of the rendering to the template.
type Change = fn(&mut Capabilities);

/// Each entry lists the alternatives for one feature, the best first. Tool calls come before the system role, because a
/// model suffers more from a foreign form of those.
const FEATURES: &[&[Change]] = &[
    &[|found| found.tool_list = ToolList::AsGiven, |found| found.tool_list = ToolList::Completed],
    // Calls and results are tried together, because a template may take one only with the other.
    &[
        |found| found.set_tool_turns(Calls::WithText, true),
        |found| found.set_tool_turns(Calls::WithTextInserted, true),
        |found| found.set_tool_turns(Calls::WithoutText, true),
        |found| found.set_tool_turns(Calls::None, true),
        |found| found.set_tool_turns(Calls::WithText, false),
        |found| found.set_tool_turns(Calls::WithoutText, false),
    ],
    &[|found| found.turns.system_role = SystemRole::Anywhere, |found| found.turns.system_role = SystemRole::First],
    &[|found| found.turns.parallel_calls = true],
    &[|found| found.turns.unanswered_calls = true],
    &[|found| found.turns.unmatched_results = true],
    &[|found| found.turns.user_after_result = true],
    &[|found| found.turns.repeated_users = true],
    &[|found| found.turns.repeated_assistants = true],
    &[|found| found.turns.empty_answers = true],
    &[|found| found.turns.assistant_first = true],
    &[|found| found.turns.no_user = true],
];

/// The messages whose calls are left to the template.
#[derive(PartialEq)]
enum Calls {
    WithText,
    WithTextInserted,
    WithoutText,
    None,
}

impl Capabilities {
    /// The capabilities of a template that takes only a user's and an assistant's text, in turn.
    pub fn plain(call_form: CallForm, syntax: &'static dyn ToolSyntax) -> Self {
        let turns = TurnRules { malformed_arguments: call_form.accepts_string_arguments, ..TurnRules::PLAIN };
        Self { turns, tool_list: ToolList::InSystemPrompt, call_form, inserts_call_text: false, syntax }
    }

    /// Starts from `plain`, and returns the most that can be left to the template.
    pub fn probe(plain: Self, prober: &Prober) -> Self {
        let mut found = plain;
        // The second pass finds a feature that needs a later one, such as tools that are listed in the system turn.
        for alternatives in FEATURES.iter().chain(FEATURES) {
            let mut candidates = alternatives.iter().map(|change| {
                let mut candidate = found;
                change(&mut candidate);
                candidate
            });
            found = candidates.find(|candidate| prober.renders_all(candidate)).unwrap_or(found);
        }
        found.turns.result_ids = prober.shows_result_ids(&found);
        found.turns.user_keeps_tool_loop = prober.user_keeps_tool_loop(&found);
        found
    }

    /// The plainer forms to try, in order, if the template raises an error on what no probe had, such as a schema.
    pub fn fallbacks(self) -> [Self; 2] {
        [Self { tool_list: ToolList::InSystemPrompt, ..self }, Self::plain(self.call_form, self.syntax)]
    }

    fn set_tool_turns(&mut self, calls: Calls, results: bool) {
        self.turns.calls = calls != Calls::None && self.call_form.renders_calls();
        self.turns.calls_with_text = matches!(calls, Calls::WithText | Calls::WithTextInserted);
        self.inserts_call_text = calls == Calls::WithTextInserted;
        self.turns.results = results;
        // A template that renders no calls has only results that follow none.
        self.turns.unmatched_results = results && (!self.turns.calls || calls == Calls::WithoutText);
    }
}

//! The probes: sample conversations that show whether a template renders every message in its place.

use serde_json::{Value, json};

use self::Sample::{Answer, Call, CallWithText, EmptyAnswer, Result, System, TwoCalls, User};
use super::capabilities::Capabilities;
use crate::chat::conversation::{Conversation, Message, PromptEnding, Tool, ToolCall, ToolChoice, Tools};

/// One message of a probe.
#[derive(Clone, Copy)]
enum Sample {
    System,
    User,
    Answer,
    EmptyAnswer,
    Call,
    CallWithText,
    TwoCalls,
    Result,
}

const SHAPES: &[&[Sample]] = &[
    &[User, Answer, User],
    &[System, User, Answer, User],
    &[System],
    &[System, System, User, System],
    &[User, Answer, System, User, System, Answer, User],
    &[System, User, User, Answer, User],
    &[User, Answer, Answer, User],
    &[System, Answer, User],
    &[Answer, User],
    &[Call, Result],
    &[Call, Result, User],
    &[User, EmptyAnswer, User],
    &[System, User, Call, Result],
    &[System, User, Call, Result, Call, Result, Answer, User, Call, Result],
    &[User, CallWithText, Result, CallWithText, Result, Answer, User],
    &[User, TwoCalls, Result, Result, TwoCalls, Result, Result],
    &[User, Call, Result, User, Call, Result, System, Call, Result, System],
    &[User, Answer, Call, Result, Answer, User],
    &[User, Call, User, Call, Answer, User],
    &[User, Result, Answer, Result, Answer, User],
];

/// The texts of the probes' tools. A template may list tools anywhere, so their order is not checked.
const TOOL_TEXTS: [&str; 4] = ["benthic_tool", "benthic_description", "benthic_parameter", "benthic_bare_tool"];

/// A conversation, and the unique texts that its prompt must hold, in order.
struct Probe {
    conversation: Conversation,
    texts: Vec<String>,
}

impl Probe {
    fn new(shape: &[Sample], has_tools: bool) -> Self {
        let conversation = Conversation { tools: has_tools.then(sample_tools), ..Default::default() };
        let mut probe = Self { conversation, texts: Vec::new() };
        // The ids of the last calls that have no result yet, the next one last.
        let mut unanswered = Vec::new();
        for &sample in shape {
            let (role, has_text, num_calls) = match sample {
                System => ("system", true, 0),
                User => ("user", true, 0),
                Answer => ("assistant", true, 0),
                EmptyAnswer => ("assistant", false, 0),
                Call => ("assistant", false, 1),
                CallWithText => ("assistant", true, 1),
                TwoCalls => ("assistant", false, 2),
                Result => ("tool", true, 0),
            };
            let mut message = Message::new(role, if has_text { probe.next_text() } else { String::new() });
            message.calls = (0..num_calls).map(|_| probe.next_call()).collect();
            if role == "tool" {
                message.call_id = unanswered.pop().or_else(|| Some("unmatched".into()));
            } else {
                unanswered = message.calls.iter().rev().filter_map(|call| call.id.clone()).collect();
            }
            probe.conversation.messages.push(message);
        }
        probe
    }

    fn next_text(&mut self) -> String {
        let text = format!("benthic_{}_text", self.texts.len());
        self.texts.push(text.clone());
        text
    }

    fn next_call(&mut self) -> ToolCall {
        let id = Some(format!("call_{}", self.texts.len()));
        ToolCall { id, name: self.next_text(), arguments: json!({"a": 1}) }
    }

    /// True if the prompt has the tools, and has each text after the one before it, with something between them.
    fn is_whole_in(&self, prompt: &str) -> bool {
        let has_tools = self.conversation.tools.is_none() || TOOL_TEXTS.iter().all(|text| prompt.contains(text));
        let mut rest = prompt;
        let is_in_order = self.texts.iter().enumerate().all(|(index, text)| {
            let Some((before, after)) = rest.split_once(text) else { return false };
            rest = after;
            index == 0 || !before.is_empty()
        });
        has_tools && is_in_order
    }
}

pub fn sample_tools() -> Tools {
    let [name, description, parameter, bare_name] = TOOL_TEXTS;
    let parameters = json!({"type": "object", "properties": {parameter: {"type": "string", "description": "A"}}});
    let tool = |name: &str, function: Value| Tool {
        name: name.into(),
        function: function.as_object().cloned().unwrap_or_default(),
    };
    let offered = vec![
        tool(name, json!({"name": name, "description": description, "parameters": parameters})),
        tool(bare_name, json!({"name": bare_name})),
    ];
    Tools { offered, choice: ToolChoice::Auto, parallel: true, preamble: None }
}

/// Renders a conversation in the given form. It returns an empty string if the template fails.
type Render<'a> = &'a dyn Fn(&Conversation, &Capabilities) -> String;

/// Runs the probes on one template, either all with tools or all without.
pub struct Prober<'a> {
    render: Render<'a>,
    has_tools: bool,
    probes: Vec<Probe>,
}

impl<'a> Prober<'a> {
    /// Keeps the probes that pass in the `plain` form. One that fails even then says nothing about any feature.
    pub fn new(render: Render<'a>, has_tools: bool, plain: &Capabilities) -> Self {
        let probes = SHAPES.iter().map(|shape| Probe::new(shape, has_tools));
        let probes = probes.filter(|probe| probe.is_whole_in(&render(&probe.conversation, plain))).collect();
        Self { render, has_tools, probes }
    }

    /// True if every probe is rendered whole in this form.
    pub fn renders_all(&self, form: &Capabilities) -> bool {
        self.marks_every_call(form)
            && self.probes.iter().all(|probe| probe.is_whole_in(&(self.render)(&probe.conversation, form)))
    }

    /// True if the prompt depends on a result's call id.
    pub fn shows_result_ids(&self, form: &Capabilities) -> bool {
        let mut conversation = Probe::new(&[User, TwoCalls, Result], self.has_tools).conversation;
        let answers_first_call = (self.render)(&conversation, form);
        conversation.messages[2].call_id = conversation.messages[1].calls[1].id.clone();
        (self.render)(&conversation, form) != answers_first_call
    }

    /// True if a user's message after a tool result only adds to the prompt. It does not in Qwen3's template, which
    /// then drops the loop's reasoning, or in DeepSeek-V3's, which then leaves the results unclosed.
    pub fn user_keeps_tool_loop(&self, form: &Capabilities) -> bool {
        let render = |shape| {
            let mut conversation = Probe::new(shape, self.has_tools).conversation;
            conversation.messages[1].reasoning = Some("Reasoning.".into());
            // Some templates write earlier reasoning only while reasoning is on.
            conversation.thinking = Some(true);
            (self.render)(&Conversation { ending: PromptEnding::Closed, ..conversation }, form)
        };
        render(&[User, Call, Result, User]).starts_with(&render(&[User, Call, Result]))
    }

    /// The prompts of all probes, which show the tokens that the template writes.
    pub fn prompts(&self, form: &Capabilities) -> String {
        self.probes.iter().map(|probe| (self.render)(&probe.conversation, form)).collect()
    }

    /// False if the start marker is missing from later calls, as in the first templates of DeepSeek-V3 and R1. The
    /// model would copy that mistake.
    fn marks_every_call(&self, form: &Capabilities) -> bool {
        let count_markers = |shape| {
            let prompt = (self.render)(&Probe::new(shape, self.has_tools).conversation, form);
            prompt.matches(form.syntax.start_marker()).count()
        };
        let [none, one, two] =
            [&[User][..], &[User, Call, Result], &[User, Call, Result, Call, Result]].map(count_markers);
        one <= none || two > one
    }
}

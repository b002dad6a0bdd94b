//! Finds out what a template can write, by rendering samples and looking for them in the result.
//!
//! Many templates skip tools, calls or results without a word, and each wants its own form of them.

use serde_json::{Value, json};

use super::call_ids::IdForm;
use crate::chat::tools::{HERMES, SYNTAXES, ToolSyntax};
use crate::text::Tokenizer;

const MARK: &str = "benthic_mark";
const NAME: &str = "benthic_function";
const ARGUMENTS: &str = r#"{"benthic_key": 1}"#;
const ID: &str = "call_123456789";

pub struct Abilities {
    pub takes_system: bool,
    pub lists_tools: bool,
    pub calls: Option<CallForm>,
    pub writes_results: bool,
    pub syntax: &'static dyn ToolSyntax,
}

/// How a turn must be given for its calls to be written.
#[derive(Clone, Copy, Default)]
pub struct CallForm {
    /// DeepSeek-V3's writes calls only if the content is null. Most would fail on that, or print it.
    pub needs_null: bool,
    pub ids: IdForm,
    /// Whether arguments come out right if given as JSON text, and if given as an object.
    pub takes_text: bool,
    pub takes_object: bool,
    pub takes_several: bool,
}

impl Abilities {
    /// `render` takes messages and tools, and gives nothing if the template fails.
    pub fn probe(source: &str, tokenizer: &Tokenizer, render: impl Fn(Value, Value) -> String) -> Self {
        let message = |role: &str, content: &str| json!({"role": role, "content": content});
        let question = message("user", "?");
        let tools = |name: &str| {
            let parameters = json!({"type": "object", "properties": {"a": {"type": "string", "description": "A"}}});
            json!([{"type": "function", "function": {"name": name, "description": "F", "parameters": parameters}}])
        };
        let with_turns = |turns: &[Value]| render([std::slice::from_ref(&question), turns].concat().into(), tools("f"));

        let forms = [(false, IdForm::Any), (true, IdForm::Any), (false, IdForm::Short), (false, IdForm::Numbered)];
        let found = forms.into_iter().find_map(|(needs_null, ids)| {
            probe_calls(CallForm { needs_null, ids, ..CallForm::default() }, |turn| with_turns(&[turn]))
        });
        let (calls, turn, sample) = match found {
            Some((form, turn)) => (Some(form), turn.clone(), with_turns(&[turn])),
            None => (None, message("assistant", "!"), String::new()),
        };
        let result = json!({"role": "tool", "content": MARK, "tool_call_id": "123456789"});
        Self {
            takes_system: render(json!([message("system", MARK), question]), Value::Null).contains(MARK),
            lists_tools: render(json!([question]), tools(MARK)).contains(MARK),
            calls,
            writes_results: with_turns(&[turn, result]).contains(MARK),
            syntax: recognize(&sample, source, tokenizer),
        }
    }
}

/// Completes the form if the template writes calls in it, and returns a turn that it wrote.
fn probe_calls(form: CallForm, render: impl Fn(Value) -> String) -> Option<(CallForm, Value)> {
    let turn = |arguments: &Value, count| {
        let id = form.ids.adapt(Some(ID), NAME, 0);
        let call = json!({"id": id, "type": "function", "function": {"name": NAME, "arguments": arguments}});
        json!({"role": "assistant", "content": (!form.needs_null).then_some(""), "tool_calls": vec![call; count]})
    };
    let (text, object) = (json!(ARGUMENTS), json!({"benthic_key": 1}));
    let [from_text, from_object] = [&text, &object].map(|arguments| render(turn(arguments, 1)));
    let prints_python = from_object.contains("'benthic_key'") && !from_object.contains(r#""benthic_key""#);
    let takes_object = from_object.contains(NAME) && !prints_python;
    // One that takes an object apart, as for DSML, may write text as if it were a single argument.
    let copies_text = from_text.contains(ARGUMENTS) && from_object.contains(r#""benthic_key":"#);
    let takes_text = from_text.contains(NAME) && (copies_text || !takes_object);
    let arguments = if takes_object { object } else { takes_text.then_some(text)? };
    let takes_several = render(turn(&arguments, 2)).matches(NAME).count() > 1;
    Some((CallForm { takes_text, takes_object, takes_several, ..form }, turn(&arguments, 1)))
}

/// The syntax in which the template wrote the sample, or else one that it or the tokenizer mentions.
fn recognize(sample: &str, source: &str, tokenizer: &Tokenizer) -> &'static dyn ToolSyntax {
    let squeeze = |text: &str| text.split_whitespace().collect::<String>();
    let sample = squeeze(sample);
    let wrote = |syntax: &&dyn ToolSyntax| {
        let call = squeeze(&syntax.write(&[(NAME, ARGUMENTS)]));
        call.split_once("benthic_key").is_some_and(|(head, _)| sample.contains(head))
    };
    let marked = || SYNTAXES.into_iter().filter(|syntax| !syntax.is_bare());
    let mentioned = || marked().find(|syntax| source.contains(syntax.opener()));
    let known = || marked().find(|syntax| tokenizer.marker_id(syntax.opener()).is_some());
    SYNTAXES.into_iter().find(wrote).or_else(mentioned).or_else(known).unwrap_or(&HERMES)
}

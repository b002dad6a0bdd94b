//! A model's chat template, compiled once.

use std::collections::{BTreeMap, HashSet};

use anyhow::anyhow;
use minijinja::Environment;
use minijinja::value::Serde;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::jinja;
use crate::model_config::TemplateSource;

const NAME: &str = "chat template";

/// Put at the end of a message to find that place in the prompt. The space shows whether the
/// template trims messages.
const END_MARK: &str = "BENTHIC_END_OF_MESSAGE ";

/// Put around a message's index, to find out whether the message reaches the prompt.
const INDEX_MARK: &str = "BENTHIC_INDEX";

/// Every template writes these roles, or raises an error. Many skip any other without a word.
const COMMON_ROLES: [&str; 3] = ["system", "user", "assistant"];

#[derive(Debug, Serialize)]
pub struct Message {
    pub role: String,
    pub content: String,
    /// Whatever else the client sent, such as `name` or `tool_calls`: templates see it all.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

/// Where the prompt leaves off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// At the start of the assistant's answer.
    NewTurn,
    /// After the last message and whatever closes it.
    Closed,
    /// Inside the last message, which the model carries on.
    Continue,
}

#[derive(Debug)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub ending: Ending,
    /// More variables for the template.
    pub variables: Map<String, Value>,
}

#[derive(Debug, thiserror::Error)]
pub enum TemplateError {
    #[error("this model has no chat template: use /v1/completions or /generate")]
    Missing,
    #[error("the last message cannot be continued, as the chat template leaves it out")]
    NotContinuable,
    #[error("`messages[{index}].role` is `{role:.40}`, which this model's chat template would leave out")]
    UnwrittenRole { index: usize, role: String },
    #[error(transparent)]
    Render(#[from] minijinja::Error),
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    /// DeepSeek-V3's and R1's write a turn's tool calls only if its content is null. Most others
    /// would fail on a null, or print it.
    calls_need_null: bool,
}

impl ChatTemplate {
    pub fn compile(source: &TemplateSource, special_tokens: &BTreeMap<String, String>) -> anyhow::Result<Self> {
        let mut environment = jinja::environment();
        for (name, text) in special_tokens {
            environment.add_global(name.clone(), text.as_str());
        }
        environment
            .add_template_owned(NAME, jinja::adapt_source(&source.text))
            .map_err(|error| anyhow!("the chat template in {} is invalid: {error}", source.file))?;
        let mut template = Self { environment, calls_need_null: false };
        template.calls_need_null = !template.writes_calls(json!("")) && template.writes_calls(Value::Null);
        Ok(template)
    }

    /// Whether the tool calls of a turn with this content reach the prompt.
    fn writes_calls(&self, content: Value) -> bool {
        let name = "benthic_function";
        let call = json!({"id": "123456789", "type": "function", "function": {"name": name, "arguments": "{}"}});
        let question = json!({"role": "user", "content": "?"});
        let turn = json!({"role": "assistant", "content": content, "tool_calls": [call]});
        self.run(vec![question, turn], Ending::Closed, Map::new()).is_ok_and(|prompt| prompt.contains(name))
    }

    pub fn render(&self, conversation: Conversation) -> Result<String, TemplateError> {
        let Conversation { mut messages, ending, variables } = conversation;
        if let (Ending::Continue, Some(last)) = (ending, messages.last_mut()) {
            last.content.push_str(END_MARK);
        }
        self.check_roles(&messages, &variables)?;
        let prompt = self.run(messages.iter().map(|message| self.present(message)).collect(), ending, variables)?;
        if ending != Ending::Continue {
            return Ok(prompt);
        }
        let mark = prompt.rfind(END_MARK.trim_end()).ok_or(TemplateError::NotContinuable)?;
        let (kept, cut) = prompt.split_at(mark);
        Ok(if cut.starts_with(END_MARK) { kept } else { kept.trim_end() }.to_owned())
    }

    /// Refuses a role that the template skips: the model would answer without having seen it.
    fn check_roles(&self, messages: &[Message], variables: &Map<String, Value>) -> Result<(), TemplateError> {
        let mut uncommon = messages.iter().enumerate().filter(|(_, message)| !COMMON_ROLES.contains(&&*message.role));
        if uncommon.clone().next().is_none() {
            return Ok(());
        }
        let mut marked: Vec<_> = messages.iter().map(|message| self.present(message)).collect();
        for (index, _) in uncommon.clone() {
            marked[index]["content"] = json!(format!("{INDEX_MARK}{index}{INDEX_MARK}"));
        }
        // If it is not the marks that the template objects to, the real rendering will say so.
        let Ok(prompt) = self.run(marked, Ending::Closed, variables.clone()) else {
            return Ok(());
        };
        let found = prompt.split(INDEX_MARK).filter_map(|index| messages.get(index.parse::<usize>().ok()?));
        let written: HashSet<_> = found.map(|message| &message.role).collect();
        match uncommon.find(|(_, message)| !written.contains(&message.role)) {
            Some((index, message)) => Err(TemplateError::UnwrittenRole { index, role: message.role.clone() }),
            None => Ok(()),
        }
    }

    /// A message as the template is to see it.
    fn present(&self, message: &Message) -> Value {
        let mut value = json!(message);
        let has_calls = message.other.get("tool_calls").is_some_and(|calls| calls.get(0).is_some());
        if self.calls_need_null && message.content.is_empty() && has_calls {
            value["content"] = Value::Null;
        }
        value
    }

    fn run(
        &self,
        messages: Vec<Value>,
        ending: Ending,
        mut variables: Map<String, Value>,
    ) -> Result<String, TemplateError> {
        variables.insert("messages".into(), messages.into());
        variables.insert("add_generation_prompt".into(), json!(ending == Ending::NewTurn));
        for always_defined in ["tools", "documents"] {
            variables.entry(always_defined).or_insert(Value::Null);
        }
        Ok(self.environment.get_template(NAME)?.render(Serde(&variables))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compile(text: &str) -> anyhow::Result<ChatTemplate> {
        let source = TemplateSource { file: "chat_template.jinja", text: text.into() };
        ChatTemplate::compile(&source, &[("eos_token".into(), "</s>".into())].into())
    }

    fn render(text: &str, content: &str, ending: Ending) -> Result<String, TemplateError> {
        let message = Message { role: "user".into(), content: content.into(), other: Map::new() };
        let data = json!({"z": ["海<'🌊", 1.0, 1e-7, 2], "a": {}, "n": null});
        let variables = Map::from_iter([("data".into(), data)]);
        compile(text).unwrap().render(Conversation { messages: vec![message], ending, variables })
    }

    #[test]
    fn renders_as_python_does() {
        for (template, expected) in [
            ("  {% if true %}\r\nx\r\n  {% endif %}\r\n", "x\n"),
            ("{%- generation -%} x {% endgeneration %}{{ eos_token }}", "x </s>"),
            ("{{ tools is iterable }} {{ 'a' is sequence }} {{ tools }}", "False True None"),
            ("{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
            ("{{ 'a.b.c'.rsplit('.', 1)[0] }} {{ 'a.b.c'.partition('.')[2] }}", "a.b b.c"),
            ("{{ ' a '.strip().removeprefix('a') }}{{ strftime_now('%Y') | length }}", "4"),
            ("{{ data | tojson }}", r#"{"z": ["海<'🌊", 1.0, 1e-07, 2], "a": {}, "n": null}"#),
            ("{{ data.z[0] | tojson(ensure_ascii=true) }}", r#""\u6d77<'\ud83c\udf0a""#),
            ("{{ {'b': 1, 'a': 2} | tojson(sort_keys=true, separators=(',', ':')) }}", r#"{"a":2,"b":1}"#),
            ("{{ {'a': [1, []]} | tojson(indent=1) }}", "{\n \"a\": [\n  1,\n  []\n ]\n}"),
        ] {
            assert_eq!(render(template, "", Ending::NewTurn).unwrap(), expected, "{template}");
        }
    }

    #[test]
    fn a_continued_message_is_left_open() {
        let plain = "[{{ messages[0].content }}]{% if add_generation_prompt %}>{% endif %}";
        assert_eq!(render(plain, "a ", Ending::NewTurn).unwrap(), "[a ]>");
        assert_eq!(render(plain, "a ", Ending::Closed).unwrap(), "[a ]");
        assert_eq!(render(plain, "a ", Ending::Continue).unwrap(), "[a ");
        let trimming = "[{{ messages[0].content | trim }}]";
        assert_eq!(render(trimming, "a ", Ending::Continue).unwrap(), "[a");
        let dropped = render("nothing", "a", Ending::Continue);
        assert!(matches!(dropped, Err(TemplateError::NotContinuable)));
    }

    #[test]
    fn a_raised_exception_reaches_the_caller() {
        let error = render("{{ raise_exception('no such role') }}", "", Ending::NewTurn);
        assert!(error.unwrap_err().to_string().contains("no such role"));
    }

    #[test]
    fn a_syntax_error_names_the_file() {
        let error = compile("{% if %}").err().unwrap().to_string();
        assert!(error.contains("chat_template.jinja") && !error.contains('\n'), "{error}");
    }
}

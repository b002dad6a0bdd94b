//! A model's Jinja chat template, rendered as transformers' `apply_chat_template` renders it.

mod call_ids;
mod capabilities;
mod inputs;
mod jinja;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};

use anyhow::anyhow;
use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Map, Value, json};

use self::capabilities::Capabilities;
use self::inputs::TemplateInputs;
use super::conversation::{Conversation, PromptEnding, THINKING_SWITCHES};
use super::output_limit::BoundedText;
use super::reasoning;
use super::renderer::{ChatRenderer, TemplateError};
use super::tools::ToolSyntax;
use crate::model_config::TemplateSource;
use crate::text::Tokenizer;

const TEMPLATE_NAME: &str = "chat template";

/// The number of instructions that one rendering may run: ample for any conversation, and about a second's work.
const FUEL: u64 = 20_000_000;
/// The number of instructions for each sample that `Capabilities::probe` renders at start-up.
const PROBE_FUEL: u64 = 200_000;

/// The text that `check_roles` puts around a number, to find out whether a role's messages reach the prompt.
const ROLE_SENTINEL: &str = "BENTHIC_ROLE";

/// Every template renders these roles or raises an error, once `inputs` has adapted `tool` and `developer`. Many
/// templates silently skip any other role.
const COMMON_ROLES: [&str; 5] = ["system", "user", "assistant", "tool", "developer"];

/// A compiled chat template, and what is known about it from probing.
pub struct ChatTemplate {
    environment: Environment<'static>,
    capabilities: Capabilities,
    /// The template's source and its rendered samples. The source alone is not enough, since a template may build a
    /// token from parts.
    markup: String,
    may_reason: bool,
    has_reasoning_switch: bool,
}

impl ChatTemplate {
    pub fn compile(
        source: &TemplateSource,
        special_tokens: &BTreeMap<String, String>,
        tokenizer: &Tokenizer,
    ) -> anyhow::Result<Self> {
        let mut environment = jinja::environment();
        for (name, text) in special_tokens {
            environment.add_global(name.clone(), text.as_str());
        }
        environment
            .add_template_owned(TEMPLATE_NAME, jinja::adapt_source(&source.text))
            .map_err(|error| anyhow!("the chat template in {} is invalid: {error}", source.file))?;
        environment.set_fuel(Some(PROBE_FUEL));
        let markup = RefCell::new(source.text.clone());
        let capabilities = Capabilities::probe(&source.text, tokenizer, |messages, tools| {
            let variables = Map::from_iter([("tools".into(), tools)]);
            let prompt = render_template(&environment, messages, variables, PromptEnding::NewTurn).unwrap_or_default();
            markup.borrow_mut().push_str(&prompt);
            prompt
        });
        environment.set_fuel(Some(FUEL));
        let may_reason = source.text.contains(reasoning::CLOSE) && tokenizer.marker_id(reasoning::OPEN).is_some();
        let variables = environment.get_template(TEMPLATE_NAME)?.undeclared_variables(false);
        let has_reasoning_switch = THINKING_SWITCHES.iter().any(|&name| variables.contains(name));
        Ok(Self { environment, capabilities, markup: markup.into_inner(), may_reason, has_reasoning_switch })
    }

    /// Refuses a role that the template skips: the model would answer without having seen it.
    fn check_roles(
        &self,
        conversation: &Conversation,
        messages: &[Value],
        variables: &Map<String, Value>,
    ) -> Result<(), TemplateError> {
        let roles = conversation.messages.iter().map(|message| message.role.as_str()).enumerate();
        let uncommon: Vec<_> = roles.filter(|(_, role)| !COMMON_ROLES.contains(role)).collect();
        if uncommon.is_empty() {
            return Ok(());
        }
        // Each uncommon role's messages are replaced by the role's own number, which is then looked for in the prompt.
        let numbers: BTreeMap<_, _> = uncommon.iter().map(|&(index, role)| (role, index.to_string())).collect();
        let mut marked = messages.to_vec();
        for message in &mut marked {
            if let Some(number) = message["role"].as_str().and_then(|role| numbers.get(role)) {
                message["content"] = json!(format!("{ROLE_SENTINEL}{number}{ROLE_SENTINEL}"));
            }
        }
        // If the error is not caused by the sentinels, the real rendering will report it.
        let Ok(prompt) = render_template(&self.environment, marked.into(), variables.clone(), PromptEnding::Closed)
        else {
            return Ok(());
        };
        let written: HashSet<_> = prompt.split(ROLE_SENTINEL).collect();
        match uncommon.iter().find(|(_, role)| !written.contains(numbers[role].as_str())) {
            Some(&(index, role)) => Err(TemplateError::UnsupportedRole { index, role: role.into() }),
            None => Ok(()),
        }
    }
}

impl ChatRenderer for ChatTemplate {
    fn render(&self, conversation: &Conversation) -> Result<String, TemplateError> {
        let TemplateInputs { messages, tools } = TemplateInputs::new(conversation, &self.capabilities);
        let mut variables = conversation.variables.clone();
        if let Some(tools) = tools {
            variables.insert("tools".into(), tools.into());
        }
        if let Some(thinking) = conversation.reasoning_switch() {
            for name in THINKING_SWITCHES {
                variables.entry(name).or_insert(thinking.into());
            }
        }
        self.check_roles(conversation, &messages, &variables)?;
        render_template(&self.environment, messages.into(), variables, conversation.ending)
    }

    fn markup(&self) -> String {
        self.markup.clone()
    }

    fn tool_syntax(&self) -> &'static dyn ToolSyntax {
        self.capabilities.syntax
    }

    fn may_reason(&self) -> bool {
        self.may_reason
    }

    fn has_reasoning_switch(&self) -> bool {
        self.has_reasoning_switch
    }
}

/// Renders the template with the variables that transformers defines, within the limit on its output.
fn render_template(
    environment: &Environment,
    messages: Value,
    mut variables: Map<String, Value>,
    ending: PromptEnding,
) -> Result<String, TemplateError> {
    variables.insert("messages".into(), messages);
    variables.insert("add_generation_prompt".into(), json!(ending == PromptEnding::NewTurn));
    for always_defined in ["tools", "documents"] {
        variables.entry(always_defined).or_insert(Value::Null);
    }
    let template = environment.get_template(TEMPLATE_NAME)?;
    let variables = Value::Object(variables);
    let mut text = BoundedText::for_input(template.source().len() + variables.to_string().len());
    let outcome = template.render_captured_to(Serde(&variables), &mut text).map(drop);
    // An overflow also fails the rendering, so it is checked first for the better message.
    let text = text.finish().ok_or(TemplateError::PromptTooLarge)?;
    outcome?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chat::{Chat, Message, SpelledTokens};
    use crate::model_config::ModelConfig;
    use crate::text::test_tokenizers::{build, byte_level};

    fn compile(text: &str) -> anyhow::Result<Chat> {
        let chat_template = Some(TemplateSource { file: "chat_template.jinja".into(), text: text.into() });
        let special_tokens = [("eos_token".into(), "</s>".into())].into();
        let config = ModelConfig { chat_template, special_tokens, ..Default::default() };
        Chat::load(&config, &build(&byte_level(), None), SpelledTokens::Text)
    }

    fn render(text: &str, content: &str, ending: PromptEnding) -> Result<String, TemplateError> {
        let data = json!({"z": ["海<'🌊", 1.0, 1e-7, 2], "a": {}, "n": null});
        let variables = Map::from_iter([("data".into(), data)]);
        let messages = vec![Message::new("user", content)];
        let conversation = Conversation { messages, ending, variables, ..Default::default() };
        Ok(compile(text).unwrap().prompt(conversation, &build(&byte_level(), None))?.text)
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
            assert_eq!(render(template, "", PromptEnding::NewTurn).unwrap(), expected, "{template}");
        }
    }

    #[test]
    fn a_continued_message_is_left_open() {
        let plain = "[{{ messages[0].content }}]{% if add_generation_prompt %}>{% endif %}";
        assert_eq!(render(plain, "a ", PromptEnding::NewTurn).unwrap(), "[a ]>");
        assert_eq!(render(plain, "a ", PromptEnding::Closed).unwrap(), "[a ]");
        assert_eq!(render(plain, "a ", PromptEnding::Continue).unwrap(), "[a ");
        let trimming = "[{{ messages[0].content | trim }}]";
        assert_eq!(render(trimming, "a ", PromptEnding::Continue).unwrap(), "[a");
        let dropped = render("nothing", "a", PromptEnding::Continue);
        assert!(matches!(dropped, Err(TemplateError::NotContinuable)));
    }

    #[test]
    fn a_prompt_stays_in_proportion_to_its_request() {
        let repeating = |times| format!("{{% for _ in range({times}) %}}{{{{ messages[0].content }}}}{{% endfor %}}");
        let content = "a".repeat(100_000);
        assert_eq!(render(&repeating(8), &content, PromptEnding::NewTurn).unwrap().len(), 800_000);
        assert!(matches!(
            render(&repeating(9000), &content, PromptEnding::NewTurn),
            Err(TemplateError::PromptTooLarge)
        ));

        let nested =
            format!("{{{{ {}range(9000) | list{} | tojson(indent=4) | length }}}}", "[".repeat(20), "]".repeat(20));
        assert!(render(&nested, "", PromptEnding::NewTurn).unwrap_err().to_string().contains("nested so deeply"));
    }

    #[test]
    fn a_raised_exception_reaches_the_caller() {
        let error = render("{{ raise_exception('no such role') }}", "", PromptEnding::NewTurn);
        assert!(error.unwrap_err().to_string().contains("no such role"));
    }

    #[test]
    fn a_syntax_error_names_the_file() {
        let error = compile("{% if %}").err().unwrap().to_string();
        assert!(error.contains("chat_template.jinja") && !error.contains('\n'), "{error}");
    }
}

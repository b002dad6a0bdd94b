//! A model's Jinja chat template, rendered as transformers' `apply_chat_template` renders it.

mod call_form;
mod call_ids;
mod call_texts;
mod capabilities;
mod effort;
mod inputs;
mod jinja;
mod probes;
mod quoted_tags;
mod tool_list;

use std::collections::{BTreeMap, HashSet};

use anyhow::anyhow;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Map, Value, json};

use self::call_form::CallForm;
use self::capabilities::{Capabilities, ToolList};
use self::effort::EffortLevels;
use self::inputs::TemplateInputs;
use self::probes::{Prober, sample_tools};
use super::conversation::{Conversation, PromptEnding, THINKING_SWITCHES};
use super::output_limit::BoundedText;
use super::reasoning::ReasoningTags;
use super::renderer::{ChatRenderer, TemplateError};
use super::tools::{SAMPLE_NAME, ToolSyntax, detect_syntax};
use crate::model_config::TemplateSource;
use crate::text::Tokenizer;

const TEMPLATE_NAME: &str = "chat template";

/// The number of instructions that one rendering may run: ample for any conversation, and about a second's work.
const FUEL: u64 = 20_000_000;
/// The number of instructions for each probe that is rendered at start-up.
const PROBE_FUEL: u64 = 200_000;

/// The text that `check_roles` puts around a number, to find out whether a role's messages reach the prompt.
const ROLE_SENTINEL: &str = "BENTHIC_ROLE";

/// The normaliser sees to it that these roles reach the prompt. Many templates silently skip any other role.
const COMMON_ROLES: [&str; 5] = ["system", "user", "assistant", "tool", "developer"];

/// A compiled chat template, and what is known about it from probing.
pub struct ChatTemplate {
    environment: Environment<'static>,
    without_tools: Capabilities,
    /// A template may be stricter once it has tools, as Llama 3.1's is.
    with_tools: Capabilities,
    /// The template's source and its rendered samples. The source alone is not enough, since a template may build a
    /// token from parts.
    markup: String,
    effort_levels: EffortLevels,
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
        let (call_form, sample) = CallForm::probe(|answer| render_answer(&environment, answer));
        let text_sample = render_answer(&environment, json!({"role": "assistant", "content": SAMPLE_NAME}));
        let plain = Capabilities::plain(call_form, detect_syntax(&sample, &text_sample, &source.text, tokenizer));
        let mut markup = format!("{}{sample}", source.text);
        let render = |conversation: &Conversation, capabilities: &Capabilities| {
            render_conversation(&environment, conversation, capabilities).unwrap_or_default()
        };
        let [without_tools, with_tools] = [false, true].map(|has_tools| {
            let prober = Prober::new(&render, has_tools, &plain);
            let found = Capabilities::probe(plain, &prober);
            markup += &prober.prompts(&found);
            found
        });
        let tags = ReasoningTags::of(tokenizer);
        let may_reason = source.text.contains(tags.close) && tokenizer.marker_id(tags.open).is_some();
        let variables = environment.get_template(TEMPLATE_NAME)?.undeclared_variables(false);
        let effort_levels = EffortLevels::probe(|variables| {
            render_template(&environment, json!([{"role": "user", "content": "?"}]), variables, PromptEnding::NewTurn)
                .ok()
        });
        let has_reasoning_switch =
            THINKING_SWITCHES.iter().any(|&name| variables.contains(name)) || effort_levels.reads_none;
        environment.set_fuel(Some(FUEL));
        Ok(Self { environment, without_tools, with_tools, markup, effort_levels, may_reason, has_reasoning_switch })
    }

    /// Refuses a role that the template skips: the model would answer without having seen it.
    fn check_roles(&self, conversation: &Conversation, capabilities: &Capabilities) -> Result<(), TemplateError> {
        let roles = conversation.messages.iter().map(|message| message.role.as_str()).enumerate();
        let uncommon: Vec<_> = roles.filter(|(_, role)| !COMMON_ROLES.contains(role)).collect();
        if uncommon.is_empty() {
            return Ok(());
        }
        // Each uncommon role's messages are replaced by the role's own number, which is then looked for in the prompt.
        let numbers: BTreeMap<_, _> = uncommon.iter().map(|&(index, role)| (role, index.to_string())).collect();
        let TemplateInputs { messages: mut marked, variables, .. } = TemplateInputs::new(conversation, capabilities);
        for message in &mut marked {
            if let Some(number) = message["role"].as_str().and_then(|role| numbers.get(role)) {
                message["content"] = json!(format!("{ROLE_SENTINEL}{number}{ROLE_SENTINEL}"));
            }
        }
        // If the error is not caused by the sentinels, the real rendering will report it.
        let Ok(prompt) = render_template(&self.environment, marked.into(), variables, PromptEnding::Closed) else {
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
    fn prepare(&self, conversation: &mut Conversation) {
        self.effort_levels.adapt(&mut conversation.variables);
        for call in conversation.messages.iter_mut().flat_map(|message| &mut message.calls) {
            self.with_tools.call_form.adapt_arguments(call);
        }
    }

    fn render(&self, conversation: &Conversation) -> Result<String, TemplateError> {
        let capabilities = if conversation.tools.is_some() { self.with_tools } else { self.without_tools };
        self.check_roles(conversation, &capabilities)?;
        let render = |capabilities| render_conversation(&self.environment, conversation, &capabilities);
        match render(capabilities) {
            Err(TemplateError::Render(error)) if error.kind() != ErrorKind::OutOfFuel => {
                let mut fallbacks = capabilities.fallbacks().into_iter();
                fallbacks.find_map(|plainer| render(plainer).ok()).ok_or(error.into())
            }
            outcome => outcome,
        }
    }

    fn markup(&self) -> String {
        self.markup.clone()
    }

    fn tool_syntax(&self) -> &'static dyn ToolSyntax {
        self.with_tools.syntax
    }

    fn may_reason(&self) -> bool {
        self.may_reason
    }

    fn has_reasoning_switch(&self) -> bool {
        self.has_reasoning_switch
    }
}

/// A text that marks a place in a prompt. It is random digits, so that no caller can send it.
fn random_sentinel() -> String {
    format!("{:020}", fastrand::u64(..))
}

/// Renders an assistant's message after a question, with tools on offer. The result is empty if the template fails.
fn render_answer(environment: &Environment, answer: Value) -> String {
    let messages = json!([{"role": "user", "content": "?"}, answer]);
    let tools = tool_list::variable(&sample_tools(), ToolList::Completed);
    let variables = Map::from_iter([("tools".into(), json!(tools))]);
    render_template(environment, messages, variables, PromptEnding::NewTurn).unwrap_or_default()
}

fn render_conversation(
    environment: &Environment,
    conversation: &Conversation,
    capabilities: &Capabilities,
) -> Result<String, TemplateError> {
    let TemplateInputs { messages, variables, call_texts, quoted_tags } =
        TemplateInputs::new(conversation, capabilities);
    let prompt = render_template(environment, messages.into(), variables, conversation.ending)?;
    let whole = call_texts.insert(quoted_tags.restore(&prompt), capabilities.syntax);
    whole.ok_or_else(|| Error::new(ErrorKind::InvalidOperation, "the chat template leaves out a tool call").into())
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

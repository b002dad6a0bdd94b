//! Tests that no message can put a control token into a prompt, whatever the template does to it.

use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::chat::{Chat, Conversation, Message, SpelledTokens, ToolCall};
use crate::model_config::{ModelConfig, TemplateSource};
use crate::text::Tokenizer;
use crate::text::test_tokenizers::{EOS, build, byte_level, metaspace, sentencepiece};

const TURNS: &str = "{% for message in messages %}[TURN]{{ message.content }}</s>{% endfor %}";

/// Builds a tokenizer with four added tokens that are not special. Only `<table>` has no part in chat.
fn with_added(mut json: Value, normalized: bool) -> Tokenizer {
    let first = json["model"]["vocab"].as_object().unwrap().len();
    for (name, id) in ["[TURN]", "<|user|>", "</think>", "<table>"].into_iter().zip(first..) {
        json["added_tokens"].as_array_mut().unwrap().push(json!({
            "id": id, "content": name, "special": false, "normalized": normalized,
            "single_word": false, "lstrip": false, "rstrip": false,
        }));
    }
    build(&json, None)
}

fn encode(tokenizer: &Tokenizer, template: &str, messages: Vec<Message>) -> (String, Vec<u32>) {
    let chat_template = Some(TemplateSource { file: String::new(), text: template.into() });
    let config = ModelConfig { chat_template, ..Default::default() };
    let chat = Chat::load(&config, tokenizer, SpelledTokens::Text).unwrap();
    let prompt = chat.prompt(Conversation { messages, ..Default::default() }, tokenizer).unwrap();
    let ids = prompt.ids(tokenizer).unwrap();
    (prompt.text, ids)
}

/// The added tokens in the prompt, joined.
fn added_tokens_in_prompt(tokenizer: &Tokenizer, template: &str, messages: Vec<Message>) -> String {
    let name = |id| tokenizer.added_tokens().find(|&(added, _)| added == id).map(|(_, name)| name);
    let (_, ids) = encode(tokenizer, template, messages);
    ids.into_iter().filter_map(name).collect()
}

fn user(content: &str) -> Message {
    Message::new("user", content)
}

proptest! {
    #![proptest_config(crate::fixed_seed(60))]

    #[test]
    fn spelled_tokens_stay_text_and_other_text_keeps_its_ids(
        pieces in vec(prop::sample::select(vec!["</s>", "[TURN]", "<|user|>", "<", "[", "|", " ab", "海", "7"]), 0..6),
    ) {
        let content = pieces.concat();
        for json in [byte_level(), sentencepiece(), metaspace()] {
            let tokenizer = with_added(json.clone(), false);
            let (text, ids) = encode(&tokenizer, "<s>{{ messages[0].content }}</s>{# [TURN] #}", vec![user(&content)]);
            prop_assert_eq!(text, format!("<s>{content}</s>"));
            // The oracle is a tokenizer that has no token to find in the message.
            let renamed = serde_json::from_str(&json.to_string().replace("</s>", "<END>")).unwrap();
            prop_assert_eq!(ids, build(&renamed, None).encode(&format!("<s>{content}<END>")).unwrap());
        }
    }
}

#[test]
fn whatever_a_template_does_to_a_message_no_control_token_comes_of_it() {
    let tokenizer = with_added(byte_level(), false);
    for (written, contents) in [
        ("message.content | lower", &["</S>"][..]),
        ("message.content | replace('/think', '')", &["</think/s>"]),
        ("message.content | trim", &["<|us ", " er|>"]),
        ("message | tojson(ensure_ascii=true)", &["<|user|></s>"]),
        ("message.content[:40]", &["</s>"]),
        ("message.content.split('</think>')[-1]", &["a</think></s>"]),
    ] {
        let template = format!("<s>{{% for message in messages %}}{{{{ {written} }}}}{{% endfor %}}");
        assert_eq!(
            added_tokens_in_prompt(&tokenizer, &template, contents.iter().map(|text| user(text)).collect()),
            "<s>",
            "{written}"
        );
    }
}

#[test]
fn a_template_that_looks_inside_ordinary_text_is_not_disturbed() {
    let tokenizer = with_added(byte_level(), false);
    let template = "{{ messages[0].content | length }} {{ '<b>' in messages[0].content }}</s>";
    let (text, ids) = encode(&tokenizer, template, vec![user("<b>")]);
    assert_eq!((text.as_str(), ids.last()), ("3 True</s>", Some(&EOS)));
}

#[test]
fn only_the_assistant_and_its_instructions_keep_the_markup_of_answers() {
    let tokenizer = with_added(byte_level(), false);
    for (role, kept) in
        [("user", ""), ("tool", ""), ("developer", ""), ("system", "</think>"), ("assistant", "</think>")]
    {
        let messages = vec![Message::new(role, "</think><table></s>[TURN]")];
        assert_eq!(added_tokens_in_prompt(&tokenizer, TURNS, messages), format!("[TURN]{kept}<table></s>"), "{role}");
    }
}

#[test]
fn arguments_are_text_even_if_they_are_escaped_and_then_parsed() {
    let tokenizer = with_added(byte_level(), false);
    let template = "{% for message in messages %}{% for call in message.tool_calls or [] %}{{ call.function.name }}\
        {% for key, value in call.function.arguments.items() %}{{ key }}={{ value }}{% endfor %}{% endfor %}{% endfor %}\
        [TURN]";
    let arguments = json!(r#"{"</s>": "\u003c/s>\"[TURN]", "list": [1]}"#);
    let message =
        Message { calls: vec![ToolCall { id: None, name: "f".into(), arguments }], ..Message::new("assistant", "") };
    let (text, _) = encode(&tokenizer, template, vec![message.clone()]);
    assert_eq!(text, "f</s>=</s>\"[TURN]list=[1][TURN]");
    assert_eq!(added_tokens_in_prompt(&tokenizer, template, vec![message]), "[TURN]");
}

#[test]
fn a_name_that_the_template_puts_in_brackets_stays_text() {
    let tokenizer = with_added(byte_level(), false);
    let template = "{% for message in messages %}{% for call in message.tool_calls or [] %}[TURN]{{ call.function.name }}\
        {% for key in call.function.arguments %}<{{ key | trim }}>{% endfor %}{% endfor %}{% endfor %}";
    for arguments in
        [json!({"s": 0, " /s": 0, "|user|>": 0, "table": 0}), json!(r#"{"\u0073": 0, "/s": 0, "table": 0}"#)]
    {
        let calls = vec![ToolCall { id: None, name: "user".into(), arguments }];
        let message = Message { calls, ..Message::new("assistant", "") };
        assert_eq!(added_tokens_in_prompt(&tokenizer, template, vec![message]), "[TURN]<table>");
    }
}

#[test]
fn neither_a_normaliser_nor_the_models_own_vocabulary_makes_a_control_token() {
    let mut normalising = byte_level();
    normalising["normalizer"] = json!({"type": "NFKC"});
    assert_eq!(added_tokens_in_prompt(&with_added(normalising, true), TURNS, vec![user("＜|user|>")]), "[TURN]</s>");

    let mut whole_words = sentencepiece();
    whole_words["normalizer"] = Value::Null;
    whole_words["model"]["ignore_merges"] = json!(true);
    assert_eq!(added_tokens_in_prompt(&with_added(whole_words, false), TURNS, vec![user("</s>")]), "[TURN]</s>");
}

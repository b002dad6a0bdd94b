//! Tests of the output parser, in every tool-call syntax and however the text is divided into tokens.

mod elements;
mod python;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Map, Value, json};

use super::*;
use crate::chat::tojson::dumps;
use crate::chat::tools::*;

fn parser(start: ReasoningState, syntax: &'static dyn ToolSyntax) -> OutputParser {
    let properties = json!({
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "list": {"$ref": "#/$defs/list"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "either": {"type": ["string", "integer"]},
        "level": {"enum": ["1", 2]},
    });
    let parameters = json!({"properties": properties, "$defs": {"list": {"type": "array"}}});
    let function = Map::from_iter([("parameters".into(), parameters)]);
    let offered = ["dive", "深"].map(|name| Tool { name: name.into(), function: function.clone() });
    OutputParser::new(start, Some(CallableTools { syntax, offered: offered.into() }))
}

fn parse(start: ReasoningState, syntax: &'static dyn ToolSyntax, tokens: &[&str]) -> Vec<Segment> {
    let mut parser = parser(start, syntax);
    let mut whole = Vec::new();
    for (index, &token) in tokens.iter().enumerate() {
        parser.read([token], index + 1 == tokens.len()).into_iter().for_each(|segment| segment.append_to(&mut whole));
    }
    whole
}

fn characters(text: &str) -> Vec<&str> {
    text.split_inclusive(|_| true).chain([""]).collect()
}

/// Parses `text` whole and a character at a time, checks that both agree, and returns the segments as `(reasoning)`,
/// `text` and `name:arguments`.
fn outline(start: ReasoningState, syntax: &'static dyn ToolSyntax, text: &str) -> Vec<String> {
    let whole = parse(start, syntax, &[text]);
    assert_eq!(parse(start, syntax, &characters(text)), whole);
    let short = |Segment { kind, text }| match kind {
        SegmentKind::Reasoning => format!("({text})"),
        SegmentKind::Text => text,
        SegmentKind::Call { name, .. } => format!("{name}:{text}"),
    };
    whole.into_iter().map(short).collect()
}

#[test]
fn reasoning_is_split_from_the_answer() {
    for (start, text, expected) in [
        (ReasoningState::Possible, "\n<think>\nHm <b>.\n</think>\n\nYes </think>", &["(Hm <b>.)", "Yes </think>"][..]),
        (ReasoningState::Open, " so</think>Yes", &["( so)", "Yes"]),
        (ReasoningState::Open, "<think>\nAgain</think>Yes", &["(Again)", "Yes"]),
        (ReasoningState::Open, "cut off </thi", &["(cut off </thi)"]),
        (ReasoningState::Open, "<tool_call>{\"name\": \"dive\"}</think>", &["(<tool_call>{\"name\": \"dive\"})"]),
        (ReasoningState::Possible, "<think>\n\n</think>\n\nYes", &["Yes"]),
        (ReasoningState::Possible, " <thin ice> <think>", &[" <thin ice> <think>"]),
        (ReasoningState::Possible, "[THINK]Hm </think>[/THINK]Yes", &["(Hm </think>)", "Yes"]),
        (ReasoningState::Possible, "[THIN] [THINK]", &["[THIN] [THINK]"]),
        (ReasoningState::Closed, "<think>Yes ", &["<think>Yes "]),
    ] {
        assert_eq!(outline(start, &HERMES, text), expected);
    }
}

#[test]
fn a_call_counts_if_its_reasoning_is_never_closed() {
    for syntax in SYNTAXES.into_iter().filter(|syntax| !syntax.is_bare()) {
        let start_marker = syntax.start_marker();
        let call = syntax.write(&[("dive", r#"{"m": 1}"#)]);
        let read = |text: String| outline(ReasoningState::Open, syntax, &text);
        assert_eq!(
            read(format!("Use {start_marker}.\n\n{call}")),
            [&format!("(Use {start_marker}.)"), r#"dive:{"m": 1}"#]
        );
        assert_eq!(read(format!("Try {call}</think>No")), [&format!("(Try {call})"), "No"]);
    }
}

#[test]
fn calls_are_read_as_models_write_them() {
    let cases: &[(&'static dyn ToolSyntax, &str, &[&str])] = &[
        (
            &HERMES,
            "Wait.\n<tool_call>\n{\"name\": \"dive\", \"arguments\": {\"m\": \"</tool_call>}\\\"\"}}\n</tool_call>\nOK",
            &["Wait.", r#"dive:{"m": "</tool_call>}\""}"#, "OK"],
        ),
        (&HERMES, r#"<tool_call>{"arguments": {"m": 1}, "name": "fly"}</tool_call>"#, &[r#"fly:{"m":1}"#]),
        (&HERMES, r#"<tool_call>{"name": "dive", "arguments": "{\"m\": 1}"}"#, &[r#"dive:{"m": 1}"#]),
        (&HERMES, r#"<tool_call>{"name": "dive"}</tool_c"#, &["dive:{}"]),
        (&HERMES, r#"<tool_call>{"name": "dive", "arguments": {"m": [1</tool_call>So"#, &[r#"dive:{"m": [1"#, "So"]),
        (&HERMES, "Use <tool_call> tags, <tool_call>{\"na", &["Use <tool_call> tags, <tool_call>{\"na"]),
        (&LLAMA, r#"<|python_tag|>{"type": "function", "name": "深", "parameters": {}}"#, &["深:{}"]),
        (&LLAMA, r#" {"name": "Ann", "parameters": {}}"#, &[r#" {"name": "Ann", "parameters": {}}"#]),
        (&LLAMA, r#"Say {"name": "dive", "parameters": {}}"#, &[r#"Say {"name": "dive", "parameters": {}}"#]),
        (&MISTRAL, r#"[TOOL_CALLS] [{"name": "dive", "arguments": {}, "id": "}"}]"#, &["dive:{}"]),
        (&HERMES, r#"<tool_call>[{"name": "dive"}, {"name": "深"}]</tool_call>], so"#, &["dive:{}", "深:{}", "], so"]),
        (&LLAMA, r#"{"name": "dive", "parameters": {}}; {"name": "深", "parameters": {}}"#, &["dive:{}", "深:{}"]),
        (&LLAMA, r#"Wait. <|python_tag|>{"name": "dive", "parameters": {}}"#, &["Wait.", "dive:{}"]),
        (&LLAMA, "<|python_tag|>print(1)", &["print(1)"]),
        (&XLAM, r#"[{"name": "Ann"}]"#, &[r#"[{"name": "Ann"}]"#]),
        (&MISTRAL_ARGS, r#"So[TOOL_CALLS]a[0][ARGS]{"m": "[ARGS]"}"#, &["So", r#"a[0]:{"m": "[ARGS]"}"#]),
        (&MISTRAL_ARGS, "[TOOL_CALLS]dive[CALL_ID]a1b2c3d4e[ARGS]{}[TOOL_CALLS]fly[ARGS]{}", &["dive:{}", "fly:{}"]),
        (&MISTRAL_ARGS, r#"[TOOL_CALLS][{"name": "dive", "arguments": {}}]"#, &["dive:{}"]),
        (&MISTRAL, "[TOOL_CALLS]dive{}", &["dive:{}"]),
        (&MISTRAL, "[TOOL_CALLS] opens {calls}", &["[TOOL_CALLS] opens {calls}"]),
        (&NEMOTRON, r#"<TOOLCALL>[{"name": "dive", "arguments": "{}"}]</TOOLCALL>"#, &["dive:{}"]),
        (&FUNCTIONARY, r#"So<function=dive>{"m": "</function>"}</function>"#, &["So", r#"dive:{"m": "</function>"}"#]),
        (
            &DEEPSEEK_V3,
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>dive\n```json\n{\"m\": \"```\"}\n```\
             <｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>fly\n```json\n{}\n```<｜tool▁call▁end｜>\
             <｜tool▁calls▁end｜>",
            &[r#"dive:{"m": "```"}"#, "fly:{}"],
        ),
        (
            &DEEPSEEK_V3_1,
            "So<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>{\"m\": 1}<｜tool▁call▁end｜>\
             <｜tool▁call▁begin｜>深<｜tool▁sep｜><｜tool▁call▁end｜><｜tool▁calls▁end｜>",
            &["So", r#"function:{"m": 1}"#, "深:{}"],
        ),
        (
            &KIMI_K2,
            "So<|tool_calls_section_begin|>\n<|tool_call_begin|> functions.a.b:c:12 <|tool_call_argument_begin|> \
             {\"m\": \"<|tool_call_end|>\"} <|tool_call_end|><|tool_call_begin|>深<|tool_call_argument_begin|>\
             <|tool_call_end|><|tool_calls_section_end|>",
            &["So", r#"a.b:c:{"m": "<|tool_call_end|>"}"#, "深:{}"],
        ),
    ];
    for (syntax, text, expected) in cases {
        assert_eq!(outline(ReasoningState::Possible, *syntax, text), *expected);
    }
}

#[test]
fn text_after_the_calls_keeps_what_looks_like_an_end_marker() {
    for syntax in SYNTAXES.into_iter().filter(|syntax| !syntax.is_bare()) {
        let call = syntax.write(&[("dive", "{}")]);
        let after = "```sh\nls\n```";
        assert_eq!(outline(ReasoningState::Closed, syntax, &format!("{call}\n{after}")), ["dive:{}", after]);
    }
}

#[test]
fn no_markup_follows_a_call_wherever_the_answer_is_cut_off() {
    for syntax in SYNTAXES {
        let calls = syntax.write(&[("dive", r#"{"text": "a", "count": 1}"#); 2]);
        for (end, _) in calls.char_indices() {
            let segments = parse(ReasoningState::Closed, syntax, &[&calls[..end]]);
            let mut from_call = segments.iter().skip_while(|segment| segment.kind == SegmentKind::Text);
            assert!(from_call.all(|segment| segment.kind != SegmentKind::Text), "{}: {segments:?}", &calls[..end]);
        }
    }
}

#[test]
fn the_text_of_calls_is_kept_if_they_end_the_answer() {
    let call = r#"<tool_call>{"name":"dive"}</tool_call>"#;
    for (start, text, expected) in [
        (ReasoningState::Closed, format!("So \n{call}{call}\n"), Some(format!(" \n{call}{call}\n"))),
        (ReasoningState::Closed, format!("{call}So{call}"), None),
        (ReasoningState::Open, call.into(), None),
    ] {
        let mut parser = parser(start, &HERMES);
        parser.read(characters(&text), true);
        assert_eq!(parser.calls_text(), expected.as_deref());
    }
}

#[test]
fn dsml_loses_nothing_however_it_is_broken() {
    // ¦ stands for the marker, and each text follows the opening tags of a call.
    for (text, expected) in [
        (
            "<¦parameter name=\"a\" string=\"true\"> \"1\"\n</b><¦parameter></¦parameter>\n\
             <¦parameter name=\"b\" string=\"false\"> [1e3, \"</¦parameter>\"]\n</¦parameter></¦invoke>\n\
             <¦invoke name=\"深\">\n\n</¦invoke>\n</¦tool_calls>\nSo",
            &[r#"dive:{"a": " \"1\"\n</b><¦parameter>", "b": [1e3, "</¦parameter>"]}"#, "深:{}", "So"][..],
        ),
        (r#"{"a": 1}</¦invoke></¦tool_calls>"#, &[r#"dive:{"a": 1}"#]),
        (r#"<¦parameter name="a" string="false">red sea</¦parameter></¦invoke>"#, &[r#"dive:{"a": "red sea"}"#]),
        (r#"<¦parameter name="a" string="false"></¦parameter></¦invoke>"#, &[r#"dive:{"a": ""}"#]),
        (r#"<¦parameter name="a">1</¦invoke>"#, &[r#"dive:{"a": 1}"#]),
        (r#"<¦parameter name="a">1</¦parameter><¦invoke name="深"></¦tool_calls>"#, &[r#"dive:{"a": 1}"#, "深:{}"]),
        (r#"<¦parameter name="a">1</¦parameter> or 2"#, &[r#"dive:{"a": 1}"#, "or 2"]),
        (r#"<¦parameter name="a" string="true">1 <"#, &[r#"dive:{"a": "1 <"#]),
        (r#"<¦parameter name="a" string="false">[1, 2"#, &[r#"dive:{"a": [1, 2"#]),
        (r#"<¦parameter name="a">1</¦parameter><¦parameter name="b"#, &[r#"dive:{"a": 1"#]),
        ("now", &[r#"<¦tool_calls><¦invoke name="dive">now"#]),
    ] {
        let spell = |text: &str| text.replace('¦', "｜DSML｜");
        let text = spell(&format!(r#"<¦tool_calls><¦invoke name="dive">{text}"#));
        assert_eq!(
            outline(ReasoningState::Closed, &DSML_V4, &text),
            Vec::from_iter(expected.iter().map(|segment| spell(segment)))
        );
    }
}

#[test]
fn arguments_are_streamed_before_their_call_ends() {
    let mut parser =
        OutputParser::new(ReasoningState::Open, Some(CallableTools { syntax: &HERMES, offered: [].into() }));
    let segments = parser.read(["a", "</think>", "<tool_call>", r#"{"name": "dive", "arguments": {"m": "de"#], false);
    assert_eq!(segments[1].text, r#"{"m": "de"#);
    assert_eq!(parser.reasoning_tokens(), 2);
}

#[test]
fn an_answer_in_json_is_streamed_even_if_calls_are_plain_json() {
    let text = r#"{"story": "Once"#;
    let segments =
        OutputParser::new(ReasoningState::Closed, Some(CallableTools { syntax: &LLAMA, offered: [].into() }))
            .read([text], false);
    assert_eq!(segments, [Segment { kind: SegmentKind::Text, text: text.into() }]);
}

fn any_syntax() -> impl Strategy<Value = usize> {
    0..SYNTAXES.len()
}

/// Two calls in each syntax and the other markup, cut into short pieces.
fn fragments() -> Vec<String> {
    let calls = SYNTAXES.iter().map(|syntax| syntax.write(&[("dive", r#"{"m": [1e3, "\""]}"#), ("深", "{}")]));
    let pieces = |text: String| {
        let cuts = text.split_inclusive(['>', ' ', '\n', ']', '=', '(']).map(String::from).collect::<Vec<_>>();
        cuts.into_iter().chain([text])
    };
    let others = ["<think> </think> <thi a \n", "<|python_tag|> ' ''' \\ \\u00 None <![CDATA[ ]]>"];
    calls.chain(others.map(String::from)).flat_map(pieces).collect()
}

/// Arguments of each type, whose strings look like code, markup and other values.
fn any_arguments() -> impl Strategy<Value = Value> {
    const PIECES: &[&str] = &[
        " ",
        "\n",
        "\t",
        "\r\n",
        "{",
        "}",
        "[",
        "]",
        ")",
        "\"",
        "'",
        "\\",
        "```",
        "海",
        "<",
        "&amp;",
        "1",
        "null",
        "True",
        "\u{1}",
        "</parameter>",
        "</arg_value>",
        "</param>",
        "<![CDATA[",
        "]]>",
        "<tool_call>",
        "</think>",
    ];
    let text = || vec(select(PIECES), 0..6).prop_map(|pieces| pieces.concat());
    (text(), text(), any::<i32>(), any::<Option<bool>>()).prop_map(|(text, nested, count, constant)| {
        json!({"text": text, "count": count, "list": [{&nested: [constant, 0.5]}, nested], "other": constant})
    })
}

proptest! {
    #![proptest_config(crate::fixed_seed(2048))]

    #[test]
    fn segments_do_not_depend_on_token_boundaries(
        syntax in any_syntax(),
        start in select(vec![ReasoningState::Possible, ReasoningState::Open, ReasoningState::Closed]),
        text in vec(select(fragments()), 0..12).prop_map(|pieces| pieces.concat()),
        lengths in vec(1..24_usize, 1..8),
    ) {
        let all = characters(&text);
        let mut lengths = lengths.into_iter().cycle();
        let mut tokens = Vec::new();
        let mut rest = all.as_slice();
        while !rest.is_empty() {
            let (token, after) = rest.split_at(lengths.next().unwrap().min(rest.len()));
            tokens.push(token.concat());
            rest = after;
        }
        let whole = parse(start, SYNTAXES[syntax], &[&text]);
        prop_assert_eq!(&parse(start, SYNTAXES[syntax], &all), &whole);
        prop_assert_eq!(&parse(start, SYNTAXES[syntax], &Vec::from_iter(tokens.iter().map(String::as_str))), &whole);
    }

    #[test]
    fn an_element_is_read_alike_in_any_tokens(
        pieces in vec(
            select(vec!["\n", "a", "<", "</parameter>", "<parameter=count>", "</function>", "</tool_call>"]),
            0..10,
        ),
    ) {
        let text = format!("<function=dive><parameter=text>{}", pieces.concat());
        let read = |tokens: &[&str]| parse(ReasoningState::Closed, &QWEN3_CODER, tokens);
        prop_assert_eq!(read(&[&text]), read(&characters(&text)));
    }

    #[test]
    fn written_calls_are_read_back(
        syntax in any_syntax(),
        calls in vec((select(vec!["dive", "深"]), any_arguments()), 1..4),
    ) {
        let calls: Vec<_> = calls.iter().map(|(name, arguments)| (*name, dumps(arguments))).collect();
        let text = SYNTAXES[syntax].write(&Vec::from_iter(calls.iter().map(|(name, json)| (*name, json.as_str()))));
        let expected: Vec<_> = calls.iter().map(|(name, json)| format!("{name}:{json}")).collect();
        prop_assert_eq!(outline(ReasoningState::Possible, SYNTAXES[syntax], &text), expected);
    }
}

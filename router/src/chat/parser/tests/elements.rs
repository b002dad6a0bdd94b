//! Tests of the syntaxes that write an element for each argument.

use super::*;

fn read(syntax: &'static dyn ToolSyntax, text: &str) -> Vec<String> {
    outline(ReasoningState::Closed, syntax, text)
}

#[test]
fn the_schema_gives_a_value_its_type() {
    for (key, text, expected) in [
        ("text", "1", r#""1""#),
        ("text", "null", r#""null""#),
        ("text", r#""quoted""#, r#""\"quoted\"""#),
        ("text", "\n  a\n", r#""\n  a\n""#),
        ("text", "", r#""""#),
        ("count", " 12345678901234567890123 ", "12345678901234567890123"),
        ("count", "None", "null"),
        ("count", "many", r#""many""#),
        ("list", "[1e3]", "[1e3]"),
        ("list", "[{'a': (True, None), 1: 'b'},]", r#"[{"a": [true, null], "1": "b"}]"#),
        ("list", "[a, b]", r#""[a, b]""#),
        ("list", "1, 2", r#""1, 2""#),
        ("note", "None", "null"),
        ("note", "null", "null"),
        ("note", "None yet", r#""None yet""#),
        ("note", "No", r#""No""#),
        ("note", "12", r#""12""#),
        ("either", "12", "12"),
        ("either", "012", r#""012""#),
        ("either", "1.5", r#""1.5""#),
        ("level", "1", r#""1""#),
        ("level", "2", "2"),
        ("unlisted", "False", "false"),
        ("unlisted", "[1", r#""[1""#),
    ] {
        let call = format!("<tool_call>\n<function=dive>\n<parameter={key}>\n{text}\n</parameter>\n</function>");
        assert_eq!(read(&QWEN3_CODER, &call), [format!(r#"dive:{{"{key}": {expected}}}"#)]);
    }
}

#[test]
fn qwen3_coder_loses_nothing_however_it_is_broken() {
    for (text, expected) in [
        ("So\n\n<function=dive>\n</function>\n</tool_call>\nOK", &["So", "dive:{}", "OK"][..]),
        (
            "<function=dive><parameter=text>a</parameter></function><function=深></function>",
            &[r#"dive:{"text": "a"}"#, "深:{}"],
        ),
        ("<tool_call><function=fly><parameter=a>1</parameter></tool_call>", &[r#"fly:{"a": 1}"#]),
        (r#"<tool_call>{"name": "dive", "arguments": {"a": 1}}</tool_call>"#, &[r#"dive:{"a": 1}"#]),
        (r#"<function=dive>{"a": 1}</function>"#, &[r#"dive:{"a": 1}"#]),
        (
            "<function=dive><parameter=text>\na\n</parameter>\nb\n</parameter></function>",
            &[r#"dive:{"text": "a\n</parameter>\nb"}"#],
        ),
        ("<function=dive><parameter=text>\n</parameter></function>", &[r#"dive:{"text": ""}"#]),
        ("<function=dive><parameter=text>\na\n</param", &[r#"dive:{"text": "a\n</param"#]),
        ("<function=dive><parameter=text>\na\n</parameter>\n</fun", &[r#"dive:{"text": "a""#]),
        ("<function=dive><parameter=list>\n[1,", &[r#"dive:{"list": [1,"#]),
        (
            "<function=dive><parameter=text>\na\n<parameter=count>\n1\n</function>\n</tool_call>\n",
            &[r#"dive:{"text": "a", "count": 1}"#],
        ),
        (
            "<function=dive><parameter=text>\n\n<parameter=text>\n<parameter=b>\n\
             </function>\n</tool_call>\n</parameter></function>",
            &[r#"dive:{"text": "\n<parameter=text>\n<parameter=b>\n</function>\n</tool_call>"}"#],
        ),
        ("Write <function=NAME></function>.", &["Write <function=NAME></function>."]),
        ("Write <tool_call><function=dive> first.", &["Write <tool_call><function=dive> first."]),
    ] {
        assert_eq!(read(&QWEN3_CODER, text), expected);
    }
}

#[test]
fn glm_is_read_with_any_white_space_between_tags() {
    let text =
        "<tool_call>dive\n<arg_key>text</arg_key> <arg_value>\n1 </arg_value>\n</tool_call><tool_call>深</tool_call>";
    for syntax in [&GLM_4_5, &GLM_4_7] {
        assert_eq!(read(syntax, text), [r#"dive:{"text": "\n1 "}"#, "深:{}"]);
        assert_eq!(read(syntax, "Use <tool_call> tags\nor <b>"), ["Use <tool_call> tags\nor <b>"]);
    }
}

#[test]
fn a_cdata_section_is_a_string_if_the_schema_allows_one() {
    let text = r#"<function name="dive"><param name="note"><![CDATA[None]]></param>
        <param name="text"><![CDATA[</param></function>]]></param><param name="list"><![CDATA[['<']]]></param>
        </function>"#;
    assert_eq!(read(&MINICPM, text), [r#"dive:{"note": "None", "text": "</param></function>", "list": ["<"]}"#]);
}

#[test]
fn a_string_is_streamed_as_soon_as_it_can_be_nothing_else() {
    for (key, text, expected) in [("text", "1", "\"1"), ("note", "No", ""), ("note", "Not", "\"Not"), ("list", "[", "")]
    {
        let start = format!("<tool_call>\n<function=dive>\n<parameter={key}>\n{text}");
        let segments = parser(ReasoningState::Closed, &QWEN3_CODER).read([start.as_str()], false);
        assert_eq!(segments[0].text, format!(r#"{{"{key}": {expected}"#));
    }
}

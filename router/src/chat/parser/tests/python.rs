//! Tests of pythonic calls.

use super::*;

#[test]
fn python_literals_become_json() {
    for (literal, expected) in [
        (r#"'it\'s "a"\n'"#, json!("it's \"a\"\n")),
        ("'''a\n'b' '''", json!("a\n'b' ")),
        ("''", json!("")),
        (r"r'\d\n'", json!(r"\d\n")),
        (r"'\x41\u6d77\U0001F30A\0\101\d'", json!("A海🌊\0A\\d")),
        (r#""\ud83c\udf0a""#, json!("🌊")),
        (r"'C:\users'", json!(r"C:\users")),
        ("[(1, -2.5e3), {'a': None, 'b': {},}, true, False]", json!([[1, -2.5e3], {"a": null, "b": {}}, true, false])),
        ("http://a.b/?c=d", json!("http://a.b/?c=d")),
    ] {
        let [call] = &parse(ReasoningState::Closed, &PYTHONIC, &characters(&format!("[dive(a={literal})]")))[..] else {
            panic!("{literal} makes no call");
        };
        assert_eq!(serde_json::from_str::<Value>(&call.text).unwrap(), json!({"a": expected}), "{literal}");
    }
}

#[test]
fn only_a_tool_on_offer_with_named_arguments_is_called() {
    for (text, expected) in [
        ("[\n dive(a = 1,),\n 深(),\n]", &[r#"dive:{"a": 1}"#, "深:{}"][..]),
        (r#"<|python_tag|>dive.call(query="sea")"#, &[r#"dive:{"query": "sea"}"#]),
        (r#"[dive(**{"a b": 1}), dive(c='"#, &[r#"dive:{"a b": 1}"#, r#"dive:{"c": '"#]),
        ("[dive(a='cut", &[r#"dive:{"a": "cut"#]),
        ("[fly(a=1)]", &["[fly(a=1)]"]),
        ("[dive(1)]", &["[dive(1)]"]),
        ("[dive](link)", &["[dive](link)"]),
        ("dive(a=1) dives", &["dive(a=1) dives"]),
        ("Try [dive(a=1)]", &["Try [dive(a=1)]"]),
    ] {
        for syntax in [&PYTHONIC as &dyn ToolSyntax, &LLAMA] {
            assert_eq!(outline(ReasoningState::Closed, syntax, text), expected);
        }
    }
}

//! Writes a `ValueGraph` as the rules for its JSON text.

use serde_json::{Value, json};

use super::graph::{ANY, Array, Form, Object, ROOT, SetId, ValueGraph};
use super::scalars::are_many_strings;
use crate::grammar::any_order::{Members, RequiredOrder};
use crate::grammar::lark::Lark;

/// The JSON is kept on one line, because a weak model that may write any white space can write nothing else.
const COMMA: &str = ", ?";
const COLON: &str = ": ?";
/// The text of a key, with only the escapes that `serde_json` writes. Another spelling of a listed key would pass for
/// an unlisted one.
const KEY_TEXT: &str = r#"/([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*/"#;
/// The text of a key that a pattern is matched against, which cannot see through escapes.
const UNESCAPED_KEY_TEXT: &str = r#"/[^"\\\x00-\x1F\x7F]*/"#;

impl ValueGraph<'_> {
    /// Matches the JSON of the root's values.
    pub fn write_json(&self, lark: &mut Lark, required_order: RequiredOrder) -> String {
        let mut writer = JsonWriter::new(self, lark, required_order);
        writer.define(ROOT);
        writer.set(ROOT)
    }
}

pub(super) struct JsonWriter<'w, 't, 'a> {
    graph: &'w ValueGraph<'a>,
    pub lark: &'w mut Lark<'t>,
    required_order: RequiredOrder,
    /// The rule of each set that has been defined, or that a cycle has referred to before its definition.
    names: Vec<Option<String>>,
}

impl<'w, 't, 'a> JsonWriter<'w, 't, 'a> {
    /// Defines every set but the root, to which none refers. Inner sets go first, so that equal ones share a rule.
    pub fn new(graph: &'w ValueGraph<'a>, lark: &'w mut Lark<'t>, required_order: RequiredOrder) -> Self {
        let mut writer = Self { graph, lark, required_order, names: vec![None; graph.sets.len()] };
        (ROOT + 1..graph.sets.len())
            .rev()
            .filter(|&set| !graph.sets[set].is_empty())
            .for_each(|set| writer.define(set));
        writer
    }

    fn define(&mut self, set: SetId) {
        let body = self.forms(&self.graph.sets[set]);
        match &self.names[set] {
            Some(name) => self.lark.define_declared(name, &body),
            None => self.names[set] = Some(self.lark.rule(&body)),
        }
    }

    fn set(&mut self, set: SetId) -> String {
        if set == ANY {
            return self.delegate(json!({}));
        }
        self.names[set].get_or_insert_with(|| self.lark.declare()).clone()
    }

    /// Matches any of `forms`. All listed values make one terminal, which is far quicker to match than one for each.
    pub fn forms<'f>(&mut self, forms: impl IntoIterator<Item = &'f Form<'f>>) -> String {
        let mut literals = Vec::new();
        let mut options = Vec::new();
        for form in forms {
            match form {
                Form::Listed(values) if are_many_strings(values) => {
                    options.push(self.delegate(json!({"enum": values})))
                }
                Form::Listed(values) => literals.extend(values.iter().map(|value| Lark::text(&value.to_string()))),
                Form::String(strings) => options.push(self.delegate(strings.schema())),
                Form::Delegated(schema) => options.push(self.delegate(schema.clone())),
                Form::Array(array) => options.push(self.array(array)),
                Form::Object(object) => options.push(self.object(object)),
            }
        }
        if !literals.is_empty() {
            options.push(self.lark.terminal(&literals.join(" | ")));
        }
        options.join(" | ")
    }

    fn delegate(&mut self, mut schema: Value) -> String {
        schema["x-guidance"] = match schema.get("type") {
            Some(_) => json!({"whitespace_flexible": false}),
            None => json!({"whitespace_flexible": false, "item_separator": COMMA, "key_separator": COLON}),
        };
        self.lark.rule(&format!("%json {schema}"))
    }

    fn array(&mut self, Array { prefix, rest, count }: &Array) -> String {
        // The items are written from the last to the first, since each may end the array.
        let mut tail = String::new();
        let separator = |index: usize| if index == 0 { String::new() } else { format!("/{COMMA}/") };
        let optional = |index: usize| if index < count.min as usize { "" } else { "?" };
        if let Some(rest) = rest {
            let (item, first) = (self.set(*rest), prefix.len());
            let min_more = (count.min as usize).saturating_sub(first + 1);
            let more = match count.max.map(|max| max as usize - (first + 1)) {
                Some(0) => String::new(),
                Some(max_more) => format!("(/{COMMA}/ {item}){{{min_more},{max_more}}}"),
                None => format!("(/{COMMA}/ {item}){{{min_more},}}"),
            };
            tail = format!("({} {item} {more}){}", separator(first), optional(first));
        }
        for (index, &set) in prefix.iter().enumerate().rev() {
            let items = format!("{} {} {tail}", separator(index), self.set(set));
            tail = self.lark.rule(&items) + optional(index);
        }
        format!(r#""[" {tail} "]""#)
    }

    fn object(&mut self, object: &Object) -> String {
        let mut members = Members { required_order: self.required_order, ..members_of(object) };
        let key = |name: &&str| Lark::text(&Value::from(*name).to_string());
        for property in &object.properties {
            let member = format!("{} /{COLON}/ {}", key(&property.name), self.set(property.value));
            if property.is_required { &mut members.required } else { &mut members.optional }.push(member);
        }
        for unlisted in &object.unlisted {
            let key = if object.listed_names.is_empty() && unlisted.conditions.is_empty() {
                self.delegate(json!({"type": "string"}))
            } else {
                let text = if unlisted.conditions.is_empty() { KEY_TEXT } else { UNESCAPED_KEY_TEXT };
                let escaped = object.listed_names.iter().map(|&name| {
                    let quoted = Value::from(name).to_string();
                    Lark::text(&quoted[1..quoted.len() - 1])
                });
                let name = unlisted_name(self.lark, text, &unlisted.conditions, escaped.collect());
                self.lark.terminal(&format!(r#""\"" {name} "\"""#))
            };
            members.unlisted.push(format!("{key} /{COLON}/ {}", self.set(unlisted.value)));
        }
        format!(r#""{{" {}"#, members.in_any_order(self.lark, &format!("/{COMMA}/"), r#""}""#))
    }
}

/// Starts the `Members` of an object, with its bounds and as yet no member.
pub(super) fn members_of(object: &Object) -> Members {
    let num_required = object.num_required() as u32;
    Members {
        min_others: object.count.min.saturating_sub(num_required),
        max_others: object.count.max.map(|max| max - num_required),
        ..Members::default()
    }
}

/// The terminal for the names that match `text` and all of `conditions`, and none of `listed`.
pub(super) fn unlisted_name(lark: &mut Lark, text: &str, conditions: &[String], listed: Vec<String>) -> String {
    let not_listed = (!listed.is_empty()).then(|| format!("~{}", lark.terminal(&listed.join(" | "))));
    let terms: Vec<_> = [text].into_iter().chain(conditions.iter().chain(&not_listed).map(String::as_str)).collect();
    lark.terminal(&terms.join(" & "))
}

//! Writes a `ValueGraph` as the rules for a tool call in which each argument is an element of its own, such as
//! `<parameter=NAME>VALUE</parameter>`.

use std::collections::HashMap;

use serde_json::Value;

use super::graph::{Form, Object, ROOT, SetId, ValueGraph};
use super::json::{JsonWriter, members_of, unlisted_name};
use super::node::Count;
use super::pattern;
use super::scalars::Strings;
use crate::grammar::any_order::RequiredOrder;
use crate::grammar::lark::Lark;

/// The longest name of an element that every reader takes.
const MAX_NAME_BYTES: usize = 1024;
/// The longest unlisted name, at four bytes a character.
const MAX_UNLISTED_NAME_CHARS: usize = MAX_NAME_BYTES / 4;
/// The largest bound on a length that llguidance can combine with a marker's absence. Beyond it, it runs out of fuel.
const MAX_EXACT_LENGTH: u32 = 64;

/// How a tool-call syntax writes its arguments.
pub struct ElementSyntax<'s> {
    /// The character that ends a name, which no name may contain.
    pub name_end: char,
    /// `None` if every value is JSON.
    pub unquoted: Option<Unquoted<'s>>,
    /// The Lark expression between two elements, which may be empty.
    pub separator: &'s str,
    /// Returns the Lark expression for one whole element.
    pub write: &'s dyn Fn(&mut Lark, &Element) -> String,
}

/// How a syntax writes strings without quotes.
#[derive(Clone, Copy)]
pub struct Unquoted<'s> {
    /// The text that ends a string, which no string may contain.
    pub end: &'s str,
    /// A character of `end` that is so rare that a string with a long bound on its length may do without it. If there
    /// is none, such a bound is not enforced.
    pub reserved: Option<char>,
    /// Whether the syntax can also write a string as JSON. Only then is a `format` enforced.
    pub has_quoted_form: bool,
}

impl Unquoted<'_> {
    /// True if these strings are written as JSON, in which llguidance enforces patterns and formats.
    fn quotes(self, strings: &Strings) -> bool {
        self.has_quoted_form && strings.needs_regex()
    }
}

/// One argument. It has at least one of `text` and `json`.
#[derive(Clone)]
pub struct Element {
    /// An expression of terminals for the name.
    pub name: String,
    /// An expression of terminals for the values that are strings without quotes.
    pub text: Option<String>,
    /// A rule for the other values, as JSON.
    pub json: Option<String>,
    /// Those of null, true and false that `json` matches, for a syntax that has other spellings of them.
    pub constants: Vec<Value>,
    /// Whether every string is allowed.
    pub allows_any_string: bool,
}

impl ValueGraph<'_> {
    /// True if `syntax` can write the names of all the root's properties.
    pub fn fits_elements(&self, syntax: &ElementSyntax) -> bool {
        let is_writable = |name: &str| name.len() <= MAX_NAME_BYTES && !name.contains(syntax.name_end);
        self.root_objects().flat_map(|object| &object.properties).all(|property| is_writable(property.name))
    }

    /// True if `syntax` has no way to enforce the format or the length of one of the root's properties.
    pub fn loses_keywords(&self, syntax: &ElementSyntax) -> bool {
        let is_lost = |form: &Form| match (form, syntax.unquoted) {
            (Form::String(strings), Some(unquoted)) if !unquoted.quotes(strings) => {
                !strings.formats.is_empty() || (is_long(strings.length) && unquoted.reserved.is_none())
            }
            _ => false,
        };
        self.root_objects().any(|object| {
            let listed = object.properties.iter().map(|property| property.value);
            listed
                .chain(object.unlisted.iter().map(|unlisted| unlisted.value))
                .flat_map(|set| &self.sets[set])
                .any(is_lost)
        })
    }

    /// Matches the elements of the root's objects, and then the expression `end`.
    pub fn write_elements(&self, lark: &mut Lark, syntax: &ElementSyntax, end: &str) -> String {
        let mut writer = ElementWriter {
            graph: self,
            json: JsonWriter::new(self, lark, RequiredOrder::Any),
            syntax,
            values: HashMap::new(),
        };
        let options: Vec<_> = self.root_objects().map(|object| writer.object(object, end)).collect();
        lark.rule(&options.join(" | "))
    }

    fn root_objects(&self) -> impl Iterator<Item = &Object<'_>> {
        self.sets[ROOT].iter().filter_map(|form| if let Form::Object(object) = form { Some(object) } else { None })
    }
}

struct ElementWriter<'w, 't, 'a> {
    graph: &'w ValueGraph<'a>,
    json: JsonWriter<'w, 't, 'a>,
    syntax: &'w ElementSyntax<'w>,
    /// The nameless element of each set that has been written, since many properties may share a large one.
    values: HashMap<SetId, Element>,
}

impl ElementWriter<'_, '_, '_> {
    fn object(&mut self, object: &Object, end: &str) -> String {
        let mut members = members_of(object);
        for property in &object.properties {
            let member = self.element(Lark::text(property.name), property.value);
            if property.is_required { &mut members.required } else { &mut members.optional }.push(member);
        }
        let text = format!(r"/[^\x00-\x1F\x{{{:X}}}]{{1,{MAX_UNLISTED_NAME_CHARS}}}/", u32::from(self.syntax.name_end));
        for unlisted in &object.unlisted {
            let listed = object.listed_names.iter().map(|name| Lark::text(name)).collect();
            let name = unlisted_name(self.json.lark, &text, &unlisted.conditions, listed);
            members.unlisted.push(self.element(name, unlisted.value));
        }
        members.in_any_order(self.json.lark, self.syntax.separator, end)
    }

    fn element(&mut self, name: String, set: SetId) -> String {
        if !self.values.contains_key(&set) {
            let values = self.split_values(set);
            self.values.insert(set, values);
        }
        let element = (self.syntax.write)(self.json.lark, &Element { name, ..self.values[&set].clone() });
        format!("({element})")
    }

    /// Divides a set into its unquoted strings and the rest.
    fn split_values(&mut self, set: SetId) -> Element {
        let forms = &self.graph.sets[set];
        let mut texts = Vec::new();
        let mut quoted_values = Vec::new();
        let mut others = Vec::new();
        for form in forms {
            match (form, self.syntax.unquoted) {
                (Form::Listed(values), Some(unquoted)) => {
                    for &value in values {
                        match value {
                            Value::String(text) if !text.contains(unquoted.end) => texts.push(Lark::text(text)),
                            _ => quoted_values.push(value),
                        }
                    }
                }
                (Form::String(strings), Some(unquoted)) if !unquoted.quotes(strings) => {
                    texts.push(unquoted_text(self.json.lark, strings, unquoted));
                }
                _ => others.push(form),
            }
        }
        let quoted_values = Form::Listed(quoted_values);
        let json = self.json.forms(others.into_iter().chain([&quoted_values]));
        let lark = &mut *self.json.lark;
        let is_listed =
            |value: &Value| forms.iter().any(|form| matches!(form, Form::Listed(values) if values.contains(&value)));
        Element {
            name: String::new(),
            text: (!texts.is_empty()).then(|| lark.terminal(&texts.join(" | "))),
            json: (!json.is_empty()).then(|| lark.rule(&json)),
            constants: [Value::Null, true.into(), false.into()].into_iter().filter(is_listed).collect(),
            allows_any_string: forms.iter().any(is_any_string),
        }
    }
}

fn is_any_string(form: &Form) -> bool {
    matches!(form, Form::String(strings) if strings.length == Count::default() && !strings.needs_regex())
}

fn is_long(length: Count) -> bool {
    length.max.unwrap_or(length.min) > MAX_EXACT_LENGTH
}

fn unquoted_text(lark: &mut Lark, strings: &Strings, unquoted: Unquoted) -> String {
    let Count { min, max } = strings.length;
    let bounds = format!("{{{min},{}}}", max.map(|max| max.to_string()).unwrap_or_default());
    let mut terms = match (is_long(strings.length), unquoted.reserved) {
        (true, Some(reserved)) => vec![format!(r"/[^\x{{{:X}}}]{bounds}/", u32::from(reserved))],
        (false, _) if strings.length != Count::default() => {
            vec![lark.text_without(unquoted.end), format!("/(?s:.{bounds})/")]
        }
        _ => vec![lark.text_without(unquoted.end)],
    };
    terms.extend(strings.patterns.iter().filter_map(|text| pattern::terminal(text).ok()));
    terms.join(" & ")
}

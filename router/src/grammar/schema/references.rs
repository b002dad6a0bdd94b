//! Resolves the `$ref`s of a schema. Nothing outside the schema is ever fetched.

use std::collections::HashMap;
use std::ptr;
use std::rc::Rc;

use fluent_uri::{Iri, IriRef};
use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::grammar::Schema;

const ROOT_URI: &str = "json-schema:///";
/// A longer URI identifies nothing, because each use of it as a base would copy it.
const MAX_URI_BYTES: usize = 512;

/// What a `$ref` points to.
pub enum Target<'a> {
    Object(&'a Schema),
    /// Anything that a JSON pointer reaches, which may be no schema.
    Value(&'a Value),
}

/// An index of a schema's `$id`s and anchors.
#[derive(Default)]
pub struct References<'a> {
    /// The subschemas by their base URI and anchor. The anchor of one with an `$id` is empty.
    named: HashMap<(Rc<str>, &'a str), &'a Schema>,
    /// The base URI of each subschema that has a `$ref`.
    bases: HashMap<*const Schema, Rc<str>>,
}

impl<'a> References<'a> {
    pub fn index(root: &'a Schema) -> Self {
        let mut references = Self::default();
        references.named.insert((ROOT_URI.into(), ""), root);
        references.add_object(root, ROOT_URI.into());
        references
    }

    /// Finds the target of `reference`, which is the `$ref` of `schema`.
    pub fn resolve(&self, schema: &Schema, reference: &'a str) -> Option<Target<'a>> {
        let (address, fragment) = split_fragment(reference);
        let base = join(self.bases.get(&ptr::from_ref(schema))?, address)?;
        let Some(pointer) = fragment.strip_prefix('/') else {
            return self.named.get(&(base, fragment)).copied().map(Target::Object);
        };
        let pointer = percent_decode_str(pointer).decode_utf8().ok()?;
        let (key, rest) = pointer.split_at(pointer.find('/').unwrap_or(pointer.len()));
        let key = key.replace("~1", "/").replace("~0", "~");
        let find_in = |base| self.named.get(&(base, ""))?.get(&key)?.pointer(rest);
        // Generators give every subschema an `id`, and still mean the whole schema by `#`.
        find_in(base).or_else(|| find_in(address.is_empty().then(|| ROOT_URI.into())?)).map(Target::Value)
    }

    /// Every object is taken for a schema, since a pointer may lead into any keyword. A body's nesting is bounded.
    fn add_object(&mut self, schema: &'a Schema, mut base: Rc<str>) {
        let text = |keyword: &str| schema.get(keyword).and_then(Value::as_str);
        let (address, id_anchor) = split_fragment(text("$id").or(text("id")).unwrap_or_default());
        if let Some(uri) = join(&base, address).filter(|_| !address.is_empty()) {
            base = uri;
            self.named.entry((base.clone(), "")).or_insert(schema);
        }
        for anchor in [Some(id_anchor), text("$anchor")].into_iter().flatten().filter(|anchor| !anchor.is_empty()) {
            self.named.entry((base.clone(), anchor)).or_insert(schema);
        }
        if schema.contains_key("$ref") {
            self.bases.insert(schema, base.clone());
        }
        schema.values().for_each(|value| self.add_value(value, &base));
    }

    fn add_value(&mut self, value: &'a Value, base: &Rc<str>) {
        match value {
            Value::Object(schema) => self.add_object(schema, base.clone()),
            Value::Array(items) => items.iter().for_each(|item| self.add_value(item, base)),
            _ => {}
        }
    }
}

fn split_fragment(uri: &str) -> (&str, &str) {
    uri.split_once('#').unwrap_or((uri, ""))
}

fn join(base: &Rc<str>, address: &str) -> Option<Rc<str>> {
    if address.is_empty() {
        return Some(base.clone());
    }
    let uri = IriRef::parse(address).ok()?.resolve_against(&Iri::parse(&**base).ok()?).ok()?;
    (uri.as_str().len() <= MAX_URI_BYTES).then(|| uri.as_str().into())
}

//! The OpenAPI document, and Swagger UI over it. Its schemas come from the wire types themselves.

use axum::Router;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;
use utoipa_swagger_ui::{Config, SwaggerUi};

use super::{anthropic, openai, platforms, status, tgi, tokenize};

const JSON: &str = "application/json";

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    // Relative, for a server behind a path prefix. By default the page would call a validator elsewhere.
    let config = Config::from("../api-doc/openapi.json").validator_url("none");
    SwaggerUi::new("/docs").external_url_unchecked("/api-doc/openapi.json", document()).config(config).into()
}

fn document() -> Value {
    let mut document = Document::default();
    for (tag, describe) in [
        ("OpenAI", openai::describe as fn(&mut Document)),
        ("Anthropic", anthropic::describe),
        ("TGI", tgi::describe),
        ("TGI", tokenize::describe),
        ("TGI", platforms::describe),
        ("Status", status::describe),
    ] {
        document.tag = tag;
        describe(&mut document);
    }
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Benthic",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "Any optional field may be null, and unknown fields are ignored.",
        },
        "servers": [{"url": ".."}],
        "security": [{}, {"key": []}],
        "paths": document.paths,
        "components": {
            "schemas": document.schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer", "description": "--api-key, if it is set"}},
        },
    })
}

#[derive(Default)]
pub struct Document {
    tag: &'static str,
    paths: Map<String, Value>,
    schemas: Map<String, Value>,
}

pub struct Operation<'a> {
    fields: &'a mut Value,
    schemas: &'a mut Map<String, Value>,
}

impl Document {
    pub fn get(&mut self, path: &str, summary: &str) -> Operation<'_> {
        self.add("get", path, summary)
    }

    /// `E` is the body of an error.
    pub fn post<E: ToSchema>(&mut self, path: &str, summary: &str, example: Value) -> Operation<'_> {
        let mut operation = self.add("post", path, summary);
        let content = json!({JSON: {"schema": {"allOf": []}, "example": example}});
        operation.fields["requestBody"] = json!({"required": true, "content": content});
        let content = json!({JSON: {"schema": operation.schema::<E>()}});
        operation.fields["responses"]["default"] = json!({"description": "An error", "content": content});
        operation
    }

    fn add(&mut self, method: &str, path: &str, summary: &str) -> Operation<'_> {
        let fields = &mut self.paths.entry(path).or_insert(json!({}))[method];
        *fields = json!({"tags": [self.tag], "summary": summary, "responses": {"200": {"description": "Success"}}});
        Operation { fields, schemas: &mut self.schemas }
    }
}

impl Operation<'_> {
    /// Adds a type's fields to those of the body.
    pub fn request_fields<T: ToSchema>(mut self) -> Self {
        let schema = self.schema::<T>();
        if let Value::Array(parts) = &mut self.fields["requestBody"]["content"][JSON]["schema"]["allOf"] {
            parts.push(schema);
        }
        self
    }

    pub fn path_parameter(self, name: &str) -> Self {
        self.fields["parameters"] =
            json!([{"name": name, "in": "path", "required": true, "schema": {"type": "string"}}]);
        self
    }

    pub fn response<T: ToSchema>(mut self) -> Self {
        let schema = self.schema::<T>();
        self.media_response(JSON, schema)
    }

    pub fn list_response<T: ToSchema>(mut self) -> Self {
        let schema = json!({"type": "array", "items": self.schema::<T>()});
        self.media_response(JSON, schema)
    }

    /// Server-sent events, each with a `T` in JSON as its data, but for the `last` if there is one.
    pub fn event_stream<T: ToSchema>(mut self, last: Option<&str>) -> Self {
        let data = json!({"type": "string", "contentMediaType": JSON, "contentSchema": self.schema::<T>()});
        let data = if last.is_some() { json!({"anyOf": [data, {"const": last}]}) } else { data };
        self.media_response(
            "text/event-stream",
            json!({"type": "object", "required": ["data"], "properties": {"data": data}}),
        )
    }

    pub fn media_response(self, media_type: &str, schema: Value) -> Self {
        self.fields["responses"]["200"]["content"][media_type] = json!({"schema": schema});
        self
    }

    /// A type's schema, written out in place. Those of the types within it become components.
    fn schema<T: ToSchema>(&mut self) -> Value {
        let mut needed = Vec::new();
        T::schemas(&mut needed);
        for (name, schema) in needed {
            let schema = json!(schema);
            let listed = self.schemas.entry(&name).or_insert_with(|| schema.clone());
            debug_assert_eq!(*listed, schema, "two wire types are named {name}");
        }
        json!(T::schema())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_reference_leads_to_a_schema() {
        let document = super::document();
        for reference in document.to_string().split(r##""$ref":"#"##).skip(1) {
            let (pointer, _) = reference.split_once('"').unwrap();
            assert!(document.pointer(pointer).is_some(), "{pointer}");
        }
    }
}

//! A builder of the OpenAPI document, in which each route describes itself.
//!
//! A route reads its body through several wire types, so a request's schema is the `allOf` of their schemas.

use serde_json::{Map, Value, json};
use utoipa::ToSchema;

const JSON: &str = "application/json";

/// An OpenAPI document under construction.
#[derive(Default)]
pub struct Document {
    /// The tag under which operations are being added.
    pub tag: &'static str,
    pub paths: Map<String, Value>,
    pub schemas: Map<String, Value>,
}

/// One method of one path in a `Document`, to which the request's and the response's schemas are added.
pub struct Operation<'a> {
    fields: &'a mut Value,
    schemas: &'a mut Map<String, Value>,
}

impl Document {
    pub fn get(&mut self, path: &str, summary: &str) -> Operation<'_> {
        self.add("get", path, summary)
    }

    /// Adds a POST operation that takes JSON. `E` is the body of its errors.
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
    /// Adds the fields of `T` to the request body.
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

    /// Adds a response of server-sent events, each with a `T` in JSON as its data. If `last` is given, it is the data
    /// of the final event.
    pub fn event_stream<T: ToSchema>(mut self, last: Option<&str>) -> Self {
        let data = json!({"type": "string", "contentMediaType": JSON, "contentSchema": self.schema::<T>()});
        let data = match last {
            Some(last) => json!({"anyOf": [data, {"const": last}]}),
            None => data,
        };
        self.media_response(
            "text/event-stream",
            json!({"type": "object", "required": ["data"], "properties": {"data": data}}),
        )
    }

    pub fn media_response(self, media_type: &str, schema: Value) -> Self {
        self.fields["responses"]["200"]["content"][media_type] = json!({"schema": schema});
        self
    }

    /// Returns the schema of `T`, inline. The schemas of the types nested in `T` become components.
    fn schema<T: ToSchema>(&mut self) -> Value {
        let mut nested = Vec::new();
        T::schemas(&mut nested);
        for (name, schema) in nested {
            let schema = json!(schema);
            let listed = self.schemas.entry(&name).or_insert_with(|| schema.clone());
            debug_assert_eq!(*listed, schema, "two wire types are named {name}");
        }
        json!(T::schema())
    }
}

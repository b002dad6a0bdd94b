//! The OpenAPI document, and Swagger UI over it. Its schemas are derived from the wire types.

use axum::Router;
use serde_json::{Value, json};
use utoipa_swagger_ui::{Config, SwaggerUi};

use super::common::openapi_builder::Document;
use super::{anthropic, openai, platforms, status, tgi, tokenize};

/// The routes `/docs` and `/api-doc/openapi.json`.
pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    // The URL is relative, so that it works behind a path prefix.
    // By default, Swagger UI would also call a validator on another site.
    let config = Config::from("../api-doc/openapi.json").validator_url("none");
    SwaggerUi::new("/docs").external_url_unchecked("/api-doc/openapi.json", document()).config(config).into()
}

/// A module's function that adds its routes to the document.
type Describe = fn(&mut Document);

fn document() -> Value {
    let mut document = Document::default();
    let sections: [(&str, Describe); 6] = [
        ("OpenAI", openai::describe),
        ("Anthropic", anthropic::describe),
        ("TGI", tgi::describe),
        ("TGI", tokenize::describe),
        ("TGI", platforms::describe),
        ("Status", status::describe),
    ];
    for (tag, describe) in sections {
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

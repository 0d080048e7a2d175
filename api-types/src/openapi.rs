//! Makes the OpenAPI document from the table of operations.

use http::Method;
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::operation::{Access, RequestBody, Spec};
use crate::operations::OPERATIONS;
use crate::types::{ErrorBody, VolumeErrorBody};

/// The document, as it is served and as it is committed in `api-server/openapi.json`.
pub fn document() -> String {
    let settings = SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
    // A field that may be null is optional in a request, but always present in a response.
    let mut requests = settings.clone().for_deserialize().into_generator();
    let mut responses = settings.for_serialize().into_generator();
    let mut paths = json!({});
    for spec in OPERATIONS {
        paths[spec.path][spec.method.as_str().to_lowercase()] = operation(spec, &mut requests, &mut responses);
    }
    let failure = |description: &str, schema| json!({"description": description, "content": {"application/json": {"schema": schema}}});
    let failures = json!({
        "Error": failure("A failure. After 429 or 503 it is safe to try again.", responses.subschema_for::<ErrorBody>()),
        "VolumeError": failure("A failure, whose code is a string.", responses.subschema_for::<VolumeErrorBody>()),
    });
    // Where both have a type, the request's schema is the more lenient.
    let mut schemas = responses.take_definitions(true);
    schemas.extend(requests.take_definitions(true));
    let document = json!({
        "openapi": "3.1.0",
        "info": {
            "title": "aenv",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "The control API of a node or a gateway: E2B's routes and aenv's own. A JSON body is at most 1 MiB.",
            "license": {"name": "MIT", "identifier": "MIT"},
        },
        "security": [{"key": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {
                "key": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
                "volumeToken": {"type": "http", "scheme": "bearer", "description": "The token of that volume."},
            },
            "responses": failures,
            "schemas": schemas,
        },
    });
    format!("{document:#}\n")
}

fn operation(spec: &Spec, requests: &mut SchemaGenerator, responses: &mut SchemaGenerator) -> Value {
    let mut paragraphs = spec.docs.split(|line| line.is_empty()).map(|lines| lines.concat().trim().to_owned());
    let (initial, rest) = spec.name.split_at(1);
    let mut operation = json!({
        "operationId": initial.to_lowercase() + rest,
        "tags": [spec.tag],
        "summary": paragraphs.next(),
        "responses": (spec.responses)(responses, spec.status),
    });
    if let Some(description) = paragraphs.next() {
        operation["description"] = description.into();
    }
    let failure = if spec.access == Access::VolumeToken { "VolumeError" } else { "Error" };
    operation["responses"]["default"] = json!({"$ref": format!("#/components/responses/{failure}")});
    match spec.access {
        Access::Anyone => operation["security"] = json!([]),
        Access::VolumeToken => operation["security"] = json!([{"volumeToken": []}]),
        Access::Team | Access::Operator => {}
    }
    let parameters = parameters(spec, requests);
    if !parameters.is_empty() {
        operation["parameters"] = parameters.into();
    }
    match spec.body {
        RequestBody::None => {}
        RequestBody::Stream => {
            operation["requestBody"] = json!({"required": true, "content": {"application/octet-stream": {}}});
        }
        RequestBody::Json(schema) => {
            let schema = schema(requests);
            let name = schema.get("$ref").and_then(|link| link.as_str()?.rsplit('/').next());
            let definition = name.and_then(|name| requests.definitions().get(name));
            let needs_a_field = definition.is_some_and(|it| it.get("required").or(it.get("minProperties")).is_some());
            // The body of a PUT or a PATCH is the change itself, even if each of its fields is optional.
            let is_required = needs_a_field || [Method::PUT, Method::PATCH].contains(&spec.method);
            operation["requestBody"] =
                json!({"required": is_required, "content": {"application/json": {"schema": schema}}});
        }
    }
    operation
}

fn parameters(spec: &Spec, generator: &mut SchemaGenerator) -> Vec<Value> {
    let in_path = |name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}});
    let mut parameters = Vec::from_iter(spec.placeholders().map(in_path));
    if spec.is_idempotent {
        parameters.push(json!({
            "name": "Idempotency-Key",
            "in": "header",
            "description": "A repeat with the same key and body gives the same sandboxes or snapshot.",
            "schema": {"type": "string", "minLength": 1, "maxLength": 255},
        }));
    }
    let query = spec.query.map_or(Value::Null, |schema| schema(generator).to_value());
    for (name, schema) in query["properties"].as_object().into_iter().flatten() {
        let mut schema = without_null(schema.as_object().cloned().unwrap_or_default());
        let is_required = query["required"].as_array().is_some_and(|names| names.iter().any(|it| it == name));
        let mut parameter = json!({"name": name, "in": "query", "required": is_required});
        if let Some(description) = schema.remove("description") {
            parameter["description"] = description;
        }
        parameter["schema"] = schema.into();
        parameters.push(parameter);
    }
    parameters
}

/// A query string cannot spell null, so an optional parameter is just left out.
fn without_null(mut schema: Map<String, Value>) -> Map<String, Value> {
    if let Some(Value::Array(types)) = schema.get("type") {
        schema.insert("type".to_owned(), types[0].clone());
    }
    if let Some(Value::Array(mut choices)) = schema.remove("anyOf")
        && let Value::Object(choice) = choices.swap_remove(0)
    {
        schema.extend(choice);
    }
    schema
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_committed_document_is_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../api-server/openapi.json");
        if std::env::var_os("UPDATE_OPENAPI").is_some() {
            std::fs::write(path, document()).unwrap();
        }
        let is_current = std::fs::read_to_string(path).unwrap() == document();
        assert!(is_current, "api-server/openapi.json is stale; run this test with UPDATE_OPENAPI=1");
    }

    #[test]
    fn no_two_operations_share_a_route() {
        let routes = std::collections::HashSet::<_>::from_iter(OPERATIONS.iter().map(|spec| (&spec.method, spec.path)));
        assert_eq!(routes.len(), OPERATIONS.len());
    }
}

//! Parses requests, and refuses by name each part that the type does not have.
//!
//! Ignoring such a part would do something other than what was asked.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_ignored::Path as Ignored;
use serde_json::{Map, Value};

use crate::operation::{RawRequest, RequestBody, Spec};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidRequest(pub String);

impl InvalidRequest {
    pub fn unsupported(what: &str) -> Self {
        Self(format!("{what} is not supported by this node; leave it out"))
    }

    pub fn missing(field: &str) -> Self {
        Self(format!("invalid request: missing field `{field}`"))
    }
}

#[derive(Deserialize)]
struct NoFields {}

/// Clients spell "not wanted" as null, or as something empty.
pub fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}

/// Refuses a query or a body if the operation takes none.
pub fn refuse_absent_parts(spec: &Spec, raw: &RawRequest) -> Result<(), InvalidRequest> {
    if spec.query.is_none() {
        parse_query::<NoFields>(&raw.query)?;
    }
    if matches!(spec.body, RequestBody::None) {
        parse_body::<NoFields>(&raw.body)?;
    }
    Ok(())
}

pub fn parse_query<T: DeserializeOwned>(query: &str) -> Result<T, InvalidRequest> {
    let mut ignored = Vec::new();
    let mut note = |path: Ignored| ignored.push(path.to_string());
    let pairs = || form_urlencoded::parse(query.as_bytes());
    let deserializer = serde_ignored::Deserializer::new(serde_urlencoded::Deserializer::new(pairs()), &mut note);
    let parsed = serde_path_to_error::deserialize(deserializer);
    let ignored = std::collections::HashSet::<String>::from_iter(ignored);
    match pairs().find(|(name, value)| !value.is_empty() && ignored.contains(&**name)) {
        Some((name, _)) => Err(InvalidRequest::unsupported(&format!("the query parameter {name}"))),
        None => parsed.map_err(|error| InvalidRequest(format!("invalid query: {error}"))),
    }
}

pub fn parse_body<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, InvalidRequest> {
    parse(parse_object(bytes)?.into())
}

/// A body is a JSON object, whatever its content type. An empty body counts as `{}`.
pub fn parse_object(bytes: &[u8]) -> Result<Map<String, Value>, InvalidRequest> {
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii();
    serde_json::from_slice(if text.is_empty() { b"{}" } else { text })
        .map_err(|error| InvalidRequest(format!("the body is not a JSON object: {error}")))
}

/// Every error names its field. A field that is set and that `T` lacks is refused, at any depth.
///
/// Serde hides the fields of a flattened struct and of an internally tagged enum from this check, so requests flatten
/// nothing.
pub fn parse<T: DeserializeOwned>(value: Value) -> Result<T, InvalidRequest> {
    let mut unused = None;
    let mut note = |path: Ignored| {
        let (name, given) = locate(&value, &path);
        if is_set(given) {
            unused.get_or_insert(name);
        }
    };
    let parsed = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(&value, &mut note));
    match unused {
        Some(name) => Err(InvalidRequest::unsupported(&name)),
        None => parsed.map_err(|error| InvalidRequest(format!("invalid request: {error}"))),
    }
}

/// Returns the name of a field, such as `volumeMounts[0].path`, and its value.
fn locate<'a>(root: &'a Value, path: &Ignored) -> (String, &'a Value) {
    match path {
        Ignored::Root => (String::new(), root),
        Ignored::Seq { parent, index } => {
            let (name, list) = locate(root, parent);
            (format!("{name}[{index}]"), &list[*index])
        }
        Ignored::Map { parent, key } => {
            let (name, object) = locate(root, parent);
            (if name.is_empty() { key.clone() } else { format!("{name}.{key}") }, &object[key])
        }
        Ignored::Some { parent } | Ignored::NewtypeStruct { parent } | Ignored::NewtypeVariant { parent } => {
            locate(root, parent)
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::*;

    fn refusal<O: Operation>(query: &str, body: &str) -> Option<String> {
        let raw = RawRequest { path_values: vec!["id".into()], query: query.into(), body: body.into() };
        O::decode(raw).err().map(|error| error.0)
    }

    #[test]
    fn what_an_operation_lacks_is_refused_by_name() {
        for (refusal, name) in [
            (refusal::<KillSandbox>("force=1", ""), "parameter force"),
            (refusal::<KillSandbox>("", r#"{"force": false}"#), "force"),
            (refusal::<GetNewestMetrics>("surplus=1", ""), "parameter surplus"),
            (refusal::<ListSandboxesV1>("limit=1", ""), "parameter limit"),
            (refusal::<ListSandboxes>("limit=x", ""), "limit"),
            (refusal::<CreateSandbox>("", r#"{"drives": [{"image": "a", "cache": 1}]}"#), "drives[0].cache"),
            (refusal::<ConnectSandboxV1>("", "{}"), "timeout"),
            (refusal::<SetPausedRetention>("", "{}"), "pausedRetentionSeconds"),
        ] {
            assert!(refusal.as_ref().is_some_and(|message| message.contains(name)), "{name}: {refusal:?}");
        }
    }

    #[test]
    fn what_is_null_or_empty_asks_for_nothing() {
        assert_eq!(refusal::<PauseSandbox>("a=", r#"{"a": null, "b": "", "c": [], "d": {}}"#), None);
    }
}

//! Reads a client's request, and refuses what the agent would otherwise ignore.

use serde::de::{DeserializeOwned, Error};
use serde_json::Value;

/// Fails with the name of a field that `T` lacks, at any depth, unless that is null or empty.
pub fn parse<T: DeserializeOwned>(json: &[u8]) -> serde_json::Result<T> {
    let (mut reader, mut unknown) = (serde_json::Deserializer::from_slice(json), Vec::new());
    // In the path of a field, each enclosing `Option` appears as `?`.
    let parsed = serde_ignored::deserialize(&mut reader, |path| unknown.push(path.to_string().replace("?.", "")))?;
    reader.end()?;
    if unknown.is_empty() {
        return Ok(parsed);
    }
    let whole: Value = serde_json::from_slice(json)?;
    let empty = [Value::Null, "".into(), Value::Array(Vec::new()), Value::Object(Default::default())];
    let is_empty =
        |name: &str| whole.pointer(&format!("/{}", name.replace('.', "/"))).is_some_and(|v| empty.contains(v));
    unknown.iter().find(|name| !is_empty(name)).map_or(Ok(parsed), |name| Err(Error::custom(unsupported(name))))
}

pub fn unsupported(name: &str) -> String {
    format!("{name:.200} is not supported by this sandbox; leave it out")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, serde::Deserialize)]
    struct Nested {
        inner: Option<Box<Nested>>,
    }

    #[test]
    fn an_unknown_field_is_refused_by_name_unless_it_is_empty() {
        assert!(parse::<Nested>(br#"{"inner": {"a": null, "b": ""}, "c": [], "d": {}}"#).unwrap().inner.is_some());
        let refusal = parse::<Nested>(br#"{"a": null, "inner": {"limit": 0}}"#).unwrap_err().to_string();
        assert!(refusal.starts_with("inner.limit is not supported"), "{refusal}");
    }
}

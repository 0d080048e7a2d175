//! Tells a repeat of a request from another request with the same idempotency key.

use aenv_orchestrator::RequestKey;
use serde::Serialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::control::{Answer, ApiError, Caller};

const MAX_KEY_BYTES: usize = 255;

pub fn is_valid_key(key: &[u8]) -> bool {
    (1..=MAX_KEY_BYTES).contains(&key.len()) && key.is_ascii()
}

/// `asked` is all that a repeat must have in common with the first request.
pub fn request_key(caller: &Caller, asked: impl Serialize) -> Answer<Option<RequestKey>> {
    let Some(key) = caller.idempotency_key.clone() else { return Ok(None) };
    if !is_valid_key(key.as_bytes()) {
        return Err(ApiError::bad_request("Idempotency-Key must be 1 to 255 characters of ASCII"));
    }
    let mut asked = serde_json::to_value(asked).expect("a request can be written as JSON");
    drop_nulls(&mut asked);
    Ok(Some(RequestKey { key, digest: hex::encode(Sha256::digest(asked.to_string())) }))
}

/// Digests are stored, so an optional field that a later release adds must not change them.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use aenv_api_types::{NewSandbox, strict};

    use super::*;
    use crate::control::Credential;

    #[test]
    fn the_digest_is_that_of_the_body_with_its_fields_in_order() {
        let body = r#"{"drives":[{"image":"a"}],"metadata":{"a":"b"},"templateID":"base","timeout":5}"#;
        let caller = Caller { idempotency_key: Some("k".into()), ..Caller::new(Credential::None, Default::default()) };
        let key = request_key(&caller, strict::parse_body::<NewSandbox>(body.as_bytes()).unwrap()).unwrap().unwrap();
        assert_eq!(key.digest, hex::encode(Sha256::digest(body)));
    }
}

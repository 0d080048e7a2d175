//! The private parsers, for the fuzzers.

use crate::recipe::Recipe;
use crate::{Record, envelope, keys};

/// Parses the bytes as a recipe with a valid checksum. An accepted recipe must encode to the same bytes again.
pub fn recipe(body: &[u8]) {
    let sealed = envelope::seal(b"aenvblob", &[b"\x01a", body].concat());
    if let Ok(recipe) = Recipe::decode("object", "a", &sealed) {
        assert_eq!(recipe.encode("a"), sealed);
        assert!(recipe.memory() <= 256 + 4 * sealed.len());
    }
}

pub fn record(bytes: &[u8]) {
    let _ = envelope::from_json::<Record>("object", bytes);
    let text = String::from_utf8_lossy(bytes);
    keys::key(&format!("{}/{text}", keys::RECORDS));
    if let Ok(name) = keys::object_name(&text) {
        assert_eq!(keys::key(&name).as_deref(), Some(&*text));
    }
}

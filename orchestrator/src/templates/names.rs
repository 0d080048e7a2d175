//! What templates, tags and snapshots may be called, and the keys of a template's records.

use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::model::{Error, Result, TEMPLATES};

pub const DEFAULT_TAG: &str = "default";
const MAX_BYTES: usize = 128;
const MAX_TAGS: usize = 64;
const ID_BYTES: usize = 10;

pub struct Name<'a> {
    pub base: &'a str,
    pub tag: Option<&'a str>,
}

impl<'a> Name<'a> {
    pub fn parse(given: &'a str) -> Result<Self> {
        let is_word = |part: &str, marks: &[u8]| {
            part.len() <= MAX_BYTES
                && part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || marks.contains(&byte))
        };
        let (base, tag) = given.split_once(':').map_or((given, None), |(base, tag)| (base, Some(tag)));
        if is_word(base, b"._-/") && tag.is_none_or(|tag| is_word(tag, b"._-")) {
            return Ok(Self { base, tag });
        }
        let rule = "1 to 128 of A-Z a-z 0-9 . _ / - with an optional :tag, and start with a letter or digit";
        Err(Error::Invalid { what: "a name", rule })
    }
}

/// Checks the name of a template or a snapshot, which may include a tag.
pub fn check_name(given: &str) -> Result<()> {
    Name::parse(given).map(drop)
}

/// Every node gives a name the same id, so they need not agree on one.
pub fn template_id(name: &str) -> String {
    hex::encode(&Sha256::digest(name)[..ID_BYTES])
}

fn looks_like_an_id(given: &str) -> bool {
    given.len() == 2 * ID_BYTES && given.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Returns the id that a template's name or id most likely stands for.
pub fn likely_template_id(given: &str) -> String {
    if looks_like_an_id(given) { given.to_owned() } else { template_id(given) }
}

/// Lists every id that a template's name or id can stand for, the likely one first.
pub fn ids_for(given: &str) -> Vec<String> {
    looks_like_an_id(given).then(|| given.to_owned()).into_iter().chain([template_id(given)]).collect()
}

pub fn is_build_id(tag: &str) -> bool {
    tag.contains('-') && Uuid::try_parse(tag).is_ok()
}

/// Each may have the template's name in front.
pub fn checked_tags(name: &str, tags: &[String]) -> Result<Vec<String>> {
    let check = |tag: &String| {
        let tag = tag.strip_prefix(&format!("{name}:")).unwrap_or(tag);
        check_name(&format!("{name}:{tag}"))?;
        match is_build_id(tag) {
            true => Err(Error::Invalid { what: "a tag", rule: "no UUID, which stands for the build with that id" }),
            false => Ok(tag.to_owned()),
        }
    };
    if !(1..=MAX_TAGS).contains(&tags.len()) {
        return Err(Error::Invalid { what: "the number of tags", rule: "from 1 to 64" });
    }
    let mut tags = tags.iter().map(check).collect::<Result<Vec<_>>>()?;
    tags.sort();
    tags.dedup();
    Ok(tags)
}

/// Here and below, the id is scoped by its team.
pub fn folder(id: &str) -> String {
    format!("{TEMPLATES}/{id}")
}

pub fn build_key(id: &str, build: &str) -> String {
    format!("{TEMPLATES}/{id}/builds/{build}")
}

pub fn tag_key(id: &str, tag: &str) -> String {
    format!("{TEMPLATES}/{id}/tags/{tag}")
}

/// The template's id, and the tag or the build's id.
pub fn parts_of(key: &str) -> Option<(&str, &str)> {
    key.split('/').nth(1).zip(key.split('/').nth(3))
}

//! The values that several resources use.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;
use percent_encoding::{percent_decode_str, utf8_percent_encode};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Number;

use crate::client::ESCAPED;

/// The tag that E2B gives to a template or a snapshot that has none.
pub const DEFAULT_TAG: &str = ":default";
pub const MAX_PAGE_SIZE: usize = 100;

// The bounds of a VM's size, as the OpenAPI document states them. The orchestrator enforces them.
pub(super) const MAX_CPUS: u32 = 32;
pub(super) const MIN_MEMORY_MB: u32 = 256;
pub(super) const MIN_DISK_MB: u32 = 64;
pub(super) const MAX_SIZE_MB: u32 = 1 << 20;

pub type Strings = BTreeMap<String, String>;

/// Removes the default tag from the name or id of a template or a snapshot.
pub fn untagged(name: &str) -> &str {
    name.strip_suffix(DEFAULT_TAG).unwrap_or(name)
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Error")]
pub struct ErrorBody {
    pub code: u16,
    pub message: String,
}

/// The routes for a volume's content give an error's code as a string.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct VolumeErrorBody {
    pub code: String,
    pub message: String,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Paging {
    #[schemars(range(min = 1, max = MAX_PAGE_SIZE), extend("default" = MAX_PAGE_SIZE))]
    pub limit: Option<usize>,
    /// From X-Next-Token.
    #[serde(rename = "nextToken")]
    pub next_token: Option<String>,
}

/// How durable the capture must be before the call answers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(extend("default" = "captured"))]
pub enum WaitFor {
    Captured,
    Disk,
    Store,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    Captured,
    Disk,
    Store,
    Lost,
}

/// A whole number of seconds, up to a year.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Number", into = "u64")]
pub struct Seconds(Duration);

impl Seconds {
    const MAX: u64 = 365 * 86_400;

    pub fn duration(self) -> Duration {
        self.0
    }
}

impl TryFrom<Number> for Seconds {
    type Error = String;

    fn try_from(number: Number) -> Result<Self, String> {
        // Python sends 300.0 for a float.
        match number.as_f64() {
            Some(seconds) if seconds.fract() == 0.0 && (0.0..=Self::MAX as f64).contains(&seconds) => {
                Ok(Self(Duration::from_secs_f64(seconds.abs())))
            }
            _ => Err(format!("{number} is not a whole number of seconds from 0 to {}", Self::MAX)),
        }
    }
}

impl TryFrom<u64> for Seconds {
    type Error = String;

    fn try_from(seconds: u64) -> Result<Self, String> {
        Number::from(seconds).try_into()
    }
}

impl From<Seconds> for u64 {
    fn from(seconds: Seconds) -> Self {
        seconds.0.as_secs()
    }
}

impl JsonSchema for Seconds {
    fn schema_name() -> Cow<'static, str> {
        "Seconds".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "integer", "minimum": 0, "maximum": Self::MAX})
    }
}

// It is sent with microseconds, because older Python versions parse no more.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Time(pub Timestamp);

impl Display for Time {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:.6}", self.0)
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

// The pairs that an item's metadata must all have.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline)]
pub struct MetadataFilter(pub Vec<(String, String)>);

impl MetadataFilter {
    pub fn matches(&self, metadata: &Strings) -> bool {
        self.0.iter().all(|(key, value)| metadata.get(key) == Some(value))
    }
}

/// SDKs encode each key and value twice before they join them, and the whole once more as a query.
impl TryFrom<String> for MetadataFilter {
    type Error = String;

    fn try_from(filter: String) -> Result<Self, String> {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let pair = |pair: &str| match pair.split_once('=') {
            Some((key, value)) => Ok((decode(&decode(key)), decode(&decode(value)))),
            None => Err(format!("the metadata filter {pair:?} is not key=value")),
        };
        filter.split('&').filter(|pair| !pair.is_empty()).map(pair).collect::<Result<_, _>>().map(Self)
    }
}

impl From<MetadataFilter> for String {
    fn from(filter: MetadataFilter) -> Self {
        let encode = |text: &str| utf8_percent_encode(text, ESCAPED).to_string();
        let pair = |(key, value): &(String, String)| format!("{}={}", encode(&encode(key)), encode(&encode(value)));
        Vec::from_iter(filter.0.iter().map(pair)).join("&")
    }
}

// A list in one query parameter.
#[derive(Debug, Clone, JsonSchema)]
#[schemars(inline, with = "String", bound = "")]
pub struct CommaSeparated<T>(pub Vec<T>);

impl<T> Default for CommaSeparated<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Display> Serialize for CommaSeparated<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&Vec::from_iter(self.0.iter().map(T::to_string)).join(","))
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for CommaSeparated<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.split_terminator(',').map(T::from_str).collect::<Result<_, _>>().map(Self).map_err(D::Error::custom)
    }
}

/// Implements `Display` for enums without data, with the names that they have in JSON.
macro_rules! display_as_json {
    ($($name:ty),*) => {$(
        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                serde::Serialize::serialize(self, formatter)
            }
        }
    )*};
}

pub(super) use display_as_json;

display_as_json!(Durability);

//! Secrets. No response holds a secret's value.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Strings, Time};

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NewSecret {
    #[schemars(pattern(r"^[A-Za-z0-9._-]{1,128}$"))]
    pub name: String,
    #[schemars(length(min = 1, max = 16384))]
    pub value: String,
    pub metadata: Option<Strings>,
    pub randomized_placeholder: Option<bool>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct SecretUpdate {
    #[schemars(length(min = 1, max = 16384))]
    pub value: String,
    pub metadata: Option<Strings>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SecretQuery {
    #[schemars(extend("default" = true))]
    pub include_placeholder: Option<bool>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Secret {
    #[serde(rename = "secretID")]
    pub secret_id: String,
    pub name: String,
    pub current_version: u64,
    pub metadata: Strings,
    pub created_at: Time,
    pub updated_at: Time,
    pub randomized_placeholder: bool,
    /// What stands for the value in a rule's header.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub placeholder: Option<String>,
}

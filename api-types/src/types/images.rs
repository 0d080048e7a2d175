//! Images, their credentials, and drives.

use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

use crate::strict::is_set;

/// The credentials for an image's registry.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(remote = "Self", tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase", deny_unknown_fields)]
#[schemars(rename = "Registry")]
pub enum Registry {
    #[serde(rename = "registry")]
    Login {
        username: String,
        password: String,
    },
    Aws {
        aws_access_key_id: String,
        aws_secret_access_key: String,
        aws_region: String,
    },
    Gcp {
        service_account_json: String,
    },
}

/// As everywhere, an unknown field is refused only if it is set.
impl<'de> Deserialize<'de> for Registry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut fields = Map::deserialize(deserializer)?;
        fields.retain(|name, value| is_set(value) || matches!(name.as_str(), "username" | "password"));
        Self::deserialize(Value::Object(fields)).map_err(D::Error::custom)
    }
}

impl Serialize for Registry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(deny_unknown_fields)]
pub struct Drive {
    pub image: String,
    pub image_registry: Option<Registry>,
    pub mount_path: Option<String>,
    #[schemars(extend("default" = true))]
    pub read_only: Option<bool>,
    #[serde(rename = "sizeMB")]
    pub size_mb: Option<u32>,
}

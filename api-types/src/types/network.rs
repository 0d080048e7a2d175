//! A sandbox's network, as requests give it and as responses show it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::num::NonZeroU16;

use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};

use super::Strings;

/// Stands for the port in `maskRequestHost`.
pub const PORT_PLACEHOLDER: &str = "${PORT}";

/// allowPublicTraffic, exposeLocalhostPorts, maskRequestHost and httpsPorts can be set only at a create.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(deny_unknown_fields, transform = with_both_spellings)]
pub struct Network {
    /// IPv4 addresses, CIDR blocks, domains and *.domain.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub allow_out: Option<Vec<String>>,
    /// IPv4 addresses, CIDR blocks, domains and *.domain.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub deny_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 10))]
    pub dns_servers: Option<Vec<Ipv4Addr>>,
    /// By domain or *.domain.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("maxProperties" = 64))]
    pub rules: Option<BTreeMap<String, Vec<Rule>>>,
    #[serde(rename = "allow_internet_access", alias = "allowInternetAccess", skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("default" = true))]
    pub allow_public_traffic: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("default" = true))]
    pub expose_localhost_ports: Option<bool>,
    /// The Host that the guest sees. ${PORT} stands for the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("uniqueItems" = false))]
    pub https_ports: Option<BTreeSet<NonZeroU16>>,
}

/// A derived schema leaves out the alias of a field.
fn with_both_spellings(schema: &mut Schema) {
    if let Some(properties) = schema.get_mut("properties") {
        properties["allowInternetAccess"] = properties["allow_internet_access"].clone();
    }
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Rule {
    pub transform: Option<Transform>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Transform {
    pub headers: Option<Strings>,
}

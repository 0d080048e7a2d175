//! A sandbox's network, as requests give it and as answers show it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::num::NonZeroU16;

use aenv_egress::{Domain, Headers, Policy, Target};
use aenv_orchestrator::{Ingress, SandboxInfo};
use aenv_proto::guest::ENVD_PORT;
use axum::http::StatusCode;
use axum::http::uri::Authority;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Answer;
use super::extract::{Body, Named, is_set};
use crate::error::ApiError;

pub const PORT_PLACEHOLDER: &str = "${PORT}";

#[derive(Deserialize, Default)]
#[serde(rename_all = "camelCase")]
pub struct Network {
    allow_out: Option<Vec<Target>>,
    deny_out: Option<Vec<Target>>,
    dns_servers: Option<Vec<Ipv4Addr>>,
    rules: Option<BTreeMap<Domain, Vec<Rule>>>,
    #[serde(rename = "allow_internet_access", alias = "allowInternetAccess")]
    allow_internet_access: Option<bool>,

    allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    mask_request_host: Option<String>,
    https_ports: Option<BTreeSet<NonZeroU16>>,
}

#[derive(Deserialize)]
struct Rule {
    transform: Option<Transform>,
}

#[derive(Deserialize)]
struct Transform {
    headers: Option<Headers>,
}

impl Network {
    pub fn checked(self) -> Answer<(Policy, Ingress)> {
        let mut policy = Policy::default();
        (policy.allow, policy.deny) = (self.allow_out.unwrap_or_default(), self.deny_out.unwrap_or_default());
        policy.dns_servers = self.dns_servers.unwrap_or_default();
        policy.offline = self.allow_internet_access == Some(false);
        let headers = |rules: Vec<Rule>| rules.into_iter().filter_map(|rule| rule.transform?.headers).collect();
        policy.rules = self.rules.into_iter().flatten().map(|(domain, rules)| (domain, headers(rules))).collect();
        policy.rules.retain(|_, rules| rules.iter().any(|headers| !headers.is_empty()));

        let mut ingress = Ingress::default();
        ingress.needs_token = self.allow_public_traffic == Some(false);
        ingress.hides_loopback = self.expose_localhost_ports == Some(false);
        ingress.host_mask = self.mask_request_host;
        ingress.tls_ports = self.https_ports.into_iter().flatten().map(u16::from).collect();
        if ingress
            .host_mask
            .as_ref()
            .is_some_and(|mask| Authority::try_from(mask.replace(PORT_PLACEHOLDER, "1")).is_err())
        {
            return Err(ApiError::bad_request("maskRequestHost must be a host, perhaps with a port and ${PORT}"));
        }
        if ingress.tls_ports.contains(&ENVD_PORT) {
            return Err(ApiError::bad_request(format!("httpsPorts must not have {ENVD_PORT}, which is the agent's")));
        }
        Ok((policy, ingress))
    }
}

pub async fn update(Named(sandbox): Named, Body(network): Body<Network>) -> Answer<StatusCode> {
    let Network { allow_public_traffic, expose_localhost_ports, mask_request_host, https_ports, .. } = &network;
    let names_ingress = allow_public_traffic.or(*expose_localhost_ports).is_some()
        || mask_request_host.is_some()
        || https_ports.is_some();
    let (policy, ingress) = network.checked()?;
    if names_ingress && ingress != sandbox.info().ingress {
        return Err(ApiError::bad_request(
            "allowPublicTraffic, exposeLocalhostPorts, maskRequestHost and httpsPorts can be set only at a create",
        ));
    }
    sandbox.set_policy(policy).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub fn view(SandboxInfo { policy, ingress, .. }: &SandboxInfo) -> Value {
    let transforms =
        |rules: &Vec<Headers>| rules.iter().map(|headers| json!({"transform": {"headers": headers}})).collect();
    let rules: BTreeMap<_, Value> = policy.rules.iter().map(|(domain, rules)| (domain, transforms(rules))).collect();
    let mut network = json!({
        "allowOut": policy.allow,
        "denyOut": policy.deny,
        "dnsServers": policy.dns_servers,
        "rules": rules,
        "allowPublicTraffic": !ingress.needs_token,
        "exposeLocalhostPorts": !ingress.hides_loopback,
        "maskRequestHost": ingress.host_mask,
        "httpsPorts": ingress.tls_ports,
    });
    network.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| is_set(value)));
    json!({"allowInternetAccess": !policy.offline, "network": network})
}

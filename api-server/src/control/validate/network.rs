//! Checks a sandbox's network settings.

use aenv_api_types::{Network, PORT_PLACEHOLDER};
use aenv_egress::{Domain, Policy, Target};
use aenv_orchestrator::Ingress;
use aenv_proto::guest::ENVD_PORT;
use http::uri::Authority;

use crate::control::{Answer, ApiError};

fn targets(field: &str, given: Option<Vec<String>>) -> Answer<Vec<Target>> {
    let parse = |(index, text)| {
        Target::try_from(text).map_err(|error| ApiError::bad_request(format!("{field}[{index}]: {error}")))
    };
    given.into_iter().flatten().enumerate().map(parse).collect()
}

/// Whether the settings have a field that can be set only at a create.
pub fn sets_ingress(network: &Network) -> bool {
    network.allow_public_traffic.or(network.expose_localhost_ports).is_some()
        || network.mask_request_host.is_some()
        || network.https_ports.is_some()
}

pub fn network(network: Network) -> Answer<(Policy, Ingress)> {
    let mut policy = Policy {
        allow: targets("allowOut", network.allow_out)?,
        deny: targets("denyOut", network.deny_out)?,
        offline: network.allow_internet_access == Some(false),
        dns_servers: network.dns_servers.unwrap_or_default(),
        rules: Default::default(),
    };
    for (domain, rules) in network.rules.into_iter().flatten() {
        let domain = Domain::try_from(domain).map_err(|error| ApiError::bad_request(format!("rules: {error}")))?;
        policy.rules.insert(domain, rules.into_iter().filter_map(|rule| rule.transform?.headers).collect());
    }
    policy.rules.retain(|_, rules| rules.iter().any(|headers| !headers.is_empty()));

    let ingress = Ingress {
        needs_token: network.allow_public_traffic == Some(false),
        open_interpreter: false,
        hides_loopback: network.expose_localhost_ports == Some(false),
        host_mask: network.mask_request_host,
        tls_ports: network.https_ports.into_iter().flatten().map(u16::from).collect(),
    };
    if ingress.host_mask.as_ref().is_some_and(|mask| Authority::try_from(mask.replace(PORT_PLACEHOLDER, "1")).is_err())
    {
        return Err(ApiError::bad_request("maskRequestHost must be a host, perhaps with a port and ${PORT}"));
    }
    if ingress.tls_ports.contains(&ENVD_PORT) {
        return Err(ApiError::bad_request(format!("httpsPorts must not have {ENVD_PORT}, which is the agent's")));
    }
    Ok((policy, ingress))
}

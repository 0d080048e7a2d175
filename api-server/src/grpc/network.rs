//! Converts a sandbox's network settings, which the control plane has in one struct for both directions of traffic.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::num::NonZeroU16;

use aenv_api_types as api;
use aenv_proto::public as pb;

use super::Answer;
use super::fields::{given, given_list, invalid, sorted, unsorted};

pub fn request(egress: pb::EgressPolicy, ingress: pb::Ingress) -> Answer<api::Network> {
    let pb::EgressPolicy { allow_internet_access, allow_out, deny_out, dns_servers, header_rules } = egress;
    let pb::Ingress { allow_public_traffic, expose_localhost_ports, mask_request_host, https_ports } = ingress;

    let address = |text: String| text.parse().map_err(|_| invalid("dns_servers", format!("{text:?} is not IPv4")));
    let dns_servers: Vec<Ipv4Addr> = dns_servers.into_iter().map(address).collect::<Answer<_>>()?;
    let port = |number: u32| {
        let port = u16::try_from(number).ok().and_then(NonZeroU16::new);
        port.ok_or_else(|| invalid("https_ports", format!("{number} is not from 1 to 65535")))
    };
    let https_ports: BTreeSet<NonZeroU16> = https_ports.into_iter().map(port).collect::<Answer<_>>()?;
    let mut rules = BTreeMap::<String, Vec<api::Rule>>::new();
    for pb::HeaderRule { domain, headers } in header_rules {
        let transform = Some(api::Transform { headers: Some(sorted(headers)) });
        rules.entry(domain).or_default().push(api::Rule { transform });
    }
    Ok(api::Network {
        allow_out: given_list(allow_out),
        deny_out: given_list(deny_out),
        dns_servers: given_list(dns_servers),
        rules: (!rules.is_empty()).then_some(rules),
        allow_internet_access,
        allow_public_traffic,
        expose_localhost_ports,
        mask_request_host: given(mask_request_host),
        https_ports: (!https_ports.is_empty()).then_some(https_ports),
    })
}

pub fn messages(network: api::Network) -> (pb::EgressPolicy, pb::Ingress) {
    let api::Network {
        allow_out,
        deny_out,
        dns_servers,
        rules,
        allow_internet_access,
        allow_public_traffic,
        expose_localhost_ports,
        mask_request_host,
        https_ports,
    } = network;
    let mut header_rules = Vec::new();
    for (domain, rules) in rules.into_iter().flatten() {
        for api::Transform { headers } in rules.into_iter().filter_map(|api::Rule { transform }| transform) {
            header_rules
                .push(pb::HeaderRule { domain: domain.clone(), headers: unsorted(headers.unwrap_or_default()) });
        }
    }
    let egress = pb::EgressPolicy {
        allow_internet_access,
        allow_out: allow_out.unwrap_or_default(),
        deny_out: deny_out.unwrap_or_default(),
        dns_servers: dns_servers.iter().flatten().map(Ipv4Addr::to_string).collect(),
        header_rules,
    };
    let ingress = pb::Ingress {
        allow_public_traffic,
        expose_localhost_ports,
        mask_request_host: mask_request_host.unwrap_or_default(),
        https_ports: https_ports.into_iter().flatten().map(|port| port.get().into()).collect(),
    };
    (egress, ingress)
}

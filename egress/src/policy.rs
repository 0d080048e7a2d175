//! What one sandbox may reach, and the headers that are added to its requests.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use hyper::header::{HeaderName, HeaderValue};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

const MAX_ENTRIES: usize = 1024;
const MAX_DNS_SERVERS: usize = 10;
const MAX_RULES: usize = 64;
const MAX_HEADER_BYTES: usize = 32 << 10;
/// These headers say where a request goes or where it ends, so no rule may set them.
const FRAMING: [&str; 7] = ["host", "content-length", "transfer-encoding", "connection", "upgrade", "te", "trailer"];

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum InvalidPolicy {
    #[error("{0:?} is not an IPv4 address, a CIDR block, a domain or *.domain (guests have no IPv6)")]
    Target(String),
    #[error("{0:?} is not a domain or *.domain")]
    Domain(String),
    #[error("{0} may have at most {1} entries")]
    TooMany(&'static str, usize),
    #[error("allowOut names a domain, but denyOut is empty, so all else is allowed too; add 0.0.0.0/0 to denyOut")]
    NothingDenied,
    #[error("the header {1:?} for {0} cannot be set: {2}")]
    Header(String, String, &'static str),
}

/// A host's name, or `*.` and a domain, which stands for the names at any depth below that. It is in lower case.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Domain(String);

/// Normalizes a host name for comparison. Returns `None` for anything else, including an address.
pub(crate) fn host_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        (1..64).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let ends_in_word = name.rsplit('.').next()?.starts_with(|first: char| first.is_ascii_alphabetic());
    (name.len() < 254 && name.split('.').all(is_label) && ends_in_word).then(|| name.to_ascii_lowercase())
}

impl Domain {
    fn matches(&self, name: &str) -> bool {
        self.0.strip_prefix('*').map_or(self.0 == name, |suffix| name.ends_with(suffix))
    }
}

impl TryFrom<String> for Domain {
    type Error = InvalidPolicy;

    fn try_from(text: String) -> Result<Self, InvalidPolicy> {
        let (star, name) = text.strip_prefix("*.").map_or(("", text.as_str()), |rest| ("*.", rest));
        match host_name(name) {
            Some(name) => Ok(Self(format!("{star}{name}"))),
            None if text == "*" => Ok(Self(text)),
            None => Err(InvalidPolicy::Domain(text)),
        }
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// An entry of an allow or deny list. It is shown as it was given.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Target {
    text: String,
    kind: Kind,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Kind {
    Block(Ipv4Net),
    Domain(Domain),
}

pub(crate) fn parse_block(text: &str) -> Option<Ipv4Net> {
    text.parse().ok().or_else(|| Ipv4Addr::from_str(text).ok().map(Into::into))
}

impl TryFrom<String> for Target {
    type Error = InvalidPolicy;

    fn try_from(text: String) -> Result<Self, InvalidPolicy> {
        match parse_block(&text).map(Kind::Block).or_else(|| text.clone().try_into().ok().map(Kind::Domain)) {
            Some(kind) => Ok(Self { text, kind }),
            None => Err(InvalidPolicy::Target(text)),
        }
    }
}

impl From<Target> for String {
    fn from(target: Target) -> Self {
        target.text
    }
}

fn blocks(list: &[Target]) -> impl Iterator<Item = &Ipv4Net> {
    list.iter().filter_map(|target| if let Kind::Block(block) = &target.kind { Some(block) } else { None })
}

fn domains(list: &[Target]) -> impl Iterator<Item = &Domain> {
    list.iter().filter_map(|target| if let Kind::Domain(domain) = &target.kind { Some(domain) } else { None })
}

pub type Headers = BTreeMap<String, String>;

/// The default policy allows all that the node allows.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub allow: Vec<Target>,
    pub deny: Vec<Target>,
    /// This has the effect of 0.0.0.0/0 in `deny`.
    pub offline: bool,
    /// These name servers are allowed too, if `allow` has a domain.
    pub dns_servers: Vec<Ipv4Addr>,
    /// The headers to add for each domain. Later headers replace earlier ones, and all replace the guest's own.
    pub rules: BTreeMap<Domain, Vec<Headers>>,
}

impl Policy {
    pub fn offline() -> Self {
        Self { offline: true, ..Self::default() }
    }

    pub fn check(&self) -> Result<(), InvalidPolicy> {
        for (what, count, limit) in [
            ("allowOut", self.allow.len(), MAX_ENTRIES),
            ("denyOut", self.deny.len(), MAX_ENTRIES),
            ("dnsServers", self.dns_servers.len(), MAX_DNS_SERVERS),
            ("rules", self.rules.len(), MAX_RULES),
        ] {
            if count > limit {
                return Err(InvalidPolicy::TooMany(what, limit));
            }
        }
        if self.allows_domains() && self.deny.is_empty() && !self.offline {
            return Err(InvalidPolicy::NothingDenied);
        }
        for (domain, rules) in &self.rules {
            let mut bytes = 0;
            for (name, value) in rules.iter().flatten() {
                bytes += name.len() + value.len();
                let problem = match HeaderName::from_str(name) {
                    Err(_) => "that is no header's name",
                    Ok(name) if FRAMING.contains(&name.as_str()) => "it belongs to the connection",
                    Ok(_) if HeaderValue::from_str(value).is_err() => "its value has a control character",
                    Ok(_) if bytes > MAX_HEADER_BYTES => "a host's headers may have 32 KiB in all",
                    Ok(_) => continue,
                };
                return Err(InvalidPolicy::Header(domain.to_string(), name.clone(), problem));
            }
        }
        Ok(())
    }

    /// `name` is one that is known to lead to `address`.
    pub(crate) fn allows(&self, address: Ipv4Addr, name: Option<&str>) -> bool {
        // An allowed name must not open a block that is explicitly denied.
        self.allows_address(address)
            || !blocks(&self.deny).any(|block| block.prefix_len() > 0 && block.contains(&address))
                && name.map_or(!self.denies_all(), |name| self.allows_name(name))
    }

    /// Returns whether the address is allowed under any name.
    pub(crate) fn allows_address(&self, address: Ipv4Addr) -> bool {
        blocks(&self.allow).any(|block| block.contains(&address))
            || self.allows_domains() && self.dns_servers.contains(&address)
    }

    /// Returns whether the name is allowed. That also decides whether it is resolved, since a lookup alone carries data
    /// out.
    pub(crate) fn allows_name(&self, name: &str) -> bool {
        domains(&self.allow).any(|domain| domain.matches(name))
            || blocks(&self.allow).any(|block| block.prefix_len() == 0)
            || !self.offline
                && Ipv4Net::aggregate(&blocks(&self.deny).copied().collect()) != [Ipv4Net::default()]
                && !domains(&self.deny).any(|domain| domain.matches(name))
    }

    pub(crate) fn allows_domains(&self) -> bool {
        domains(&self.allow).next().is_some()
    }

    pub(crate) fn has_domains(&self) -> bool {
        self.allows_domains() || domains(&self.deny).next().is_some()
    }

    /// Returns the headers for the host itself, or else those of the narrowest pattern that it matches.
    pub(crate) fn headers_for(&self, name: &str) -> Option<&[Headers]> {
        let matching = self.rules.iter().filter(|(domain, _)| domain.matches(name));
        matching.max_by_key(|(domain, _)| (domain.0 == name, domain.0.len())).map(|(_, rules)| rules.as_slice())
    }

    fn denies_all(&self) -> bool {
        self.offline
            || blocks(&self.deny).any(|block| block.prefix_len() == 0)
            || domains(&self.deny).any(|domain| domain.0 == "*")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(allow: &[&str], deny: &[&str]) -> Policy {
        let list = |texts: &[&str]| texts.iter().map(|text| text.to_string().try_into().unwrap()).collect();
        Policy { allow: list(allow), deny: list(deny), ..Policy::default() }
    }

    #[test]
    fn allow_beats_deny_but_a_name_does_not_open_a_denied_block() {
        let policy = policy(&["1.1.1.1", "*.Example.com."], &["0.0.0.0/0", "1.0.0.0/8"]);
        let allows = |address: &str, name| policy.allows(address.parse().unwrap(), name);
        assert!(allows("1.1.1.1", None) && allows("2.2.2.2", Some("a.b.example.com")));
        assert!(!allows("1.1.1.2", Some("a.example.com")) && !allows("2.2.2.2", None));
        for name in ["example.com", "badexample.com", "a.example.com.org"] {
            assert!(!policy.allows_name(name), "{name}");
        }
    }

    #[test]
    fn blocks_that_add_up_to_everything_stop_lookups_too() {
        assert!(!policy(&[], &["0.0.0.0/1", "128.0.0.0/1"]).allows_name("example.com"));
        assert!(policy(&[], &["0.0.0.0/1"]).allows_name("example.com"));
        assert!(!policy(&[], &["*"]).allows(Ipv4Addr::new(1, 1, 1, 1), None));
    }

    #[test]
    fn what_only_looks_like_an_address_is_no_domain() {
        for text in
            ["", "1.2.3", "1.2.3.4/33", "0x7f.1", "::/0", "a..b", "a b", "http://a.b", "a.*.b", "*a.b", "a.b:80"]
        {
            assert_eq!(Target::try_from(text.to_owned()), Err(InvalidPolicy::Target(text.to_owned())));
        }
    }
}

//! A command through the node's proxy, beside one straight to the guest.

use std::fs::File;
use std::time::{Duration, Instant};

use aenv_cli::api::http_client;
use aenv_cli::bench::Summary;
use aenv_cli::process::{Envd, Launch};
use aenv_integration_tests::TestNode;
use anyhow::Result;
use serde::Serialize;

use crate::namespace::Visit;
use crate::{HOUR, direct_url};

#[derive(Serialize)]
pub struct Proxy {
    proxied: Summary,
    direct: Summary,
    added_ms: f64,
}

impl Proxy {
    pub fn print(&self) {
        println!(
            "\na command takes {:.2} through the proxy and {:.2} directly; the median of the differences is {:.2}",
            self.proxied.p50_ms, self.direct.p50_ms, self.added_ms
        );
    }
}

/// The cheapest command, since the guest's own jitter would otherwise drown the difference.
pub async fn run(node: &TestNode, count: u32) -> Result<Proxy> {
    let sandbox = node.api.create("base", HOUR).await?;
    let home = File::open("/proc/self/ns/net")?;
    let slot = File::open(node.vmm(&sandbox.id)?.file("ns/net"))?;
    let routes = [(node.api.envd(&sandbox), &home), (Envd::new(http_client(), direct_url(), sandbox.clone()), &slot)];
    let mut pairs = Vec::new();
    for round in 0..=count as usize {
        let mut pair = [Duration::ZERO; 2];
        // Each route goes first in half of the rounds.
        for side in [round % 2, 1 - round % 2] {
            let (envd, namespace) = &routes[side];
            let _visit = Visit::to(namespace)?;
            let started = Instant::now();
            envd.complete(Launch { arguments: vec!["-c".to_owned(), ":".to_owned()], ..Launch::default() }).await?;
            pair[side] = started.elapsed();
        }
        pairs.push(pair);
    }
    node.api.kill(&sandbox.id).await?;

    // The first round opened the connections.
    let pairs = &pairs[1..];
    let mut added: Vec<f64> =
        pairs.iter().map(|[proxied, direct]| (proxied.as_secs_f64() - direct.as_secs_f64()) * 1e3).collect();
    added.sort_by(f64::total_cmp);
    let side = |side: usize| Summary::of(pairs.iter().map(|pair| pair[side]));
    Ok(Proxy { proxied: side(0), direct: side(1), added_ms: added[added.len() / 2] })
}

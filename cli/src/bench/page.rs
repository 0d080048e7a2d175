//! A run's results as one page of Markdown, with the host, the peers' published figures and what holds this host back.

use std::fs;
use std::net::IpAddr;

use aenv_api_types::MemoryRoom;
use reqwest::Url;

use super::report::{Ratio, Report, Row, verdict};
use crate::table::printable;

/// CubeSandbox publishes only the time of a create.
const CUBESANDBOX_CREATE_MS: u32 = 60;
const SOURCES: &str = "The peers' figures are their own claims, from other hardware, and were not measured here. \
    [AgentENV](https://github.com/kvcache-ai/AgentENV) gives under 50 ms for a start or a resume, and under 100 ms for a \
    pause or a snapshot. [CubeSandbox](https://github.com/TencentCloud/CubeSandbox) gives under 60 ms for a create on \
    bare metal, and a mean of 67 ms and a p99 of 137 ms for 50 creates at once.";

impl Report {
    /// `url` is the node's. Only if that is on this machine does the page describe this machine.
    pub fn page(&self, url: &str) -> String {
        let cpuinfo = is_loopback(url).then(|| fs::read_to_string("/proc/cpuinfo").unwrap_or_default());
        let stages = match self.states.stages.rows() {
            rows if rows.is_empty() => {
                "The stages need the operator's key, and a node rather than a gateway.".to_owned()
            }
            rows => table(["Group", "Operation", "Mean, ms", "Stages, mean ms"], rows),
        };
        let limits = Vec::from_iter(self.limits(cpuinfo.as_deref()).iter().map(|limit| format!("- {}", text(limit))));
        let header = ["Measure", "p50, ms", "p99, ms", "AgentENV's claim", "CubeSandbox's claim"];
        let parts = [
            format!("# Benchmark of aenv {}", text(&self.node.version)),
            "## Host".to_owned(),
            table(["Part", "Value"], self.host(cpuinfo.as_deref())),
            "## Times at the client".to_owned(),
            table(header, self.rows().into_iter().map(beside_claims).collect()),
            SOURCES.to_owned(),
            table(["Ratio", "Value", "Target"], self.ratios.iter().map(Ratio::row).collect()),
            "## Times in the node, by stage".to_owned(),
            stages,
            "## What holds this host back".to_owned(),
            if limits.is_empty() { "Nothing was found.".to_owned() } else { limits.join("\n") },
        ];
        Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n\n")
    }

    fn host(&self, cpuinfo: Option<&str>) -> Vec<[String; 2]> {
        let node = &self.node;
        let mut facts = vec![("Date", format!("{:.0}", jiff::Timestamp::now()))];
        match cpuinfo {
            Some(cpuinfo) => facts.extend([
                ("CPU", format!("{} × {}", aenv_host::cpu_count(), field(cpuinfo, "model name"))),
                ("Memory", format!("{} MiB", aenv_host::memory_mib().0)),
                ("Kernel", format!("Linux {}", rustix::system::uname().release().to_string_lossy())),
            ]),
            None => facts.push(("Machine", "Unknown. Run this on the node's host to include it.".to_owned())),
        }
        facts.extend([
            ("VMM", format!("{} {}, because {}", node.vmm, node.vmm_version, node.vmm_reason)),
            ("Disks", format!("{}, because {}", node.disks, node.disks_reason)),
            ("Warm pool", format!("Up to {} VMs", node.pool.size)),
            ("Template", self.template.clone()),
        ]);
        facts.extend(
            self.creates.iter().map(|run| ("Creates", format!("{}, {} at a time", run.count, run.concurrency))),
        );
        facts.into_iter().map(|(name, value)| [name.to_owned(), value]).collect()
    }

    fn limits(&self, cpuinfo: Option<&str>) -> Vec<String> {
        let node = &self.node;
        let has_kvm_here = cpuinfo.is_some() && !node.emulated;
        let is_nested =
            has_kvm_here && field(cpuinfo.unwrap_or(""), "flags").split(' ').any(|flag| flag == "hypervisor");
        let known = [
            (
                node.emulated,
                "The guests' CPU is emulated, so no time here compares with a peer's. Use a host with KVM.",
            ),
            (
                !node.emulated && node.vmm != "firecracker",
                "QEMU starts more slowly than Firecracker. Install Firecracker.",
            ),
            (
                is_nested,
                "The host is itself a virtual machine, which makes each page fault of a guest slow. Use bare metal.",
            ),
            (
                node.disks != "ublk",
                "Disks go through FUSE, which is slower than ublk. `aenv doctor` says how to get ublk.",
            ),
            (node.pool.size == 0, "The warm pool is off, so each start makes its VM. Remove the setting `pool_size`."),
            (
                node.memory.room != MemoryRoom::Plenty,
                "The host is short of memory, so its pool is empty. Run fewer sandboxes.",
            ),
        ];
        let mut limits =
            Vec::from_iter(known.iter().filter(|(applies, _)| *applies).map(|(_, limit)| limit.to_string()));
        if has_kvm_here && let Err(unmet) = aenv_host::kvm_start_speed() {
            limits.push(format!("On this kernel, {}. To avoid that, {}.", unmet.found, unmet.remedy));
        }
        let missed = |(_, times, claim): &Row| claim.is_some_and(|limit| times.p50_ms >= f64::from(limit));
        for (operation, ..) in self.rows().into_iter().filter(missed) {
            let breakdown = self.states.stages.0.iter().find(|one| one.operation == operation);
            if let Some((whole, stage)) = breakdown.and_then(|one| Some((one.mean_ms, one.stages.first()?))) {
                let (name, share) = (&stage.name, 100.0 * stage.mean_ms / whole);
                limits.push(format!(
                    "A {operation} misses AgentENV's claim, and spends {share:.0}% of its time in the stage `{name}`."
                ));
            }
        }
        limits
    }
}

fn beside_claims((name, times, agentenv): Row) -> [String; 5] {
    let cubesandbox = (name == "create").then_some(CUBESANDBOX_CREATE_MS);
    let claim = |limit: u32| format!("under {limit}: {}", verdict(times.p50_ms < f64::from(limit)));
    let [agentenv, cubesandbox] = [agentenv, cubesandbox].map(|limit| limit.map(claim).unwrap_or_default());
    [name, format!("{:.1}", times.p50_ms), format!("{:.1}", times.p99_ms), agentenv, cubesandbox]
}

fn is_loopback(url: &str) -> bool {
    let host = Url::parse(url).ok().and_then(|url| Some(url.host_str()?.trim_matches(['[', ']']).to_owned()));
    host.is_some_and(|host| host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback()))
}

fn field<'a>(cpuinfo: &'a str, name: &str) -> &'a str {
    cpuinfo.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim())).unwrap_or("")
}

/// Keeps a template's name or a node's message from ending a cell, or from being read as HTML or a link.
fn text(raw: &str) -> String {
    printable(raw).replace('\\', "\\\\").replace('|', "\\|").replace('<', "\\<").replace('[', "\\[")
}

/// Returns nothing if there are no rows.
fn table<const N: usize>(header: [&str; N], rows: Vec<[String; N]>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let line = |cells: [String; N]| format!("| {} |", cells.map(|cell| text(&cell)).join(" | "));
    let head = [line(header.map(str::to_owned)), format!("{}|", "|---".repeat(N))];
    Vec::from_iter(head.into_iter().chain(rows.into_iter().map(line))).join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_stays_one_cell_of_text() {
        let page = table(["Name"], vec![["a|b\n<i>[c](d)".to_owned()]]);
        assert_eq!(page, "| Name |\n|---|\n| a\\|b\\\\n\\<i>\\[c](d) |");
    }

    #[test]
    fn only_a_node_on_loopback_is_this_machine() {
        let urls =
            ["http://127.0.0.1:8000", "https://[::1]", "http://localhost", "http://10.0.0.1", "http://localhost.test"];
        assert_eq!(urls.map(is_loopback), [true, true, true, false, false]);
    }
}

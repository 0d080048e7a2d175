//! `aenv doctor` prints each requirement, what it found, and how to fix it.

use std::io::{self, Write};
use std::path::Path;

use aenv_api_types::DefaultTemplateState;
use aenv_cli::api::Api;
use aenv_cli::credentials::Credentials;
use aenv_host::{Program, UnmetRequirement};
use serde::Serialize;

#[derive(Serialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// A node can run without this requirement, but not as well.
    Note,
    Fail,
}

#[derive(Serialize)]
struct Check {
    name: String,
    verdict: Verdict,
    found: String,
    fix: Option<&'static str>,
}

fn check(name: &str, if_unmet: Verdict, outcome: Result<String, UnmetRequirement>) -> Check {
    match outcome {
        Ok(found) => Check { name: name.to_owned(), verdict: Verdict::Ok, found, fix: None },
        Err(unmet) => Check { name: name.to_owned(), verdict: if_unmet, found: unmet.found, fix: Some(unmet.remedy) },
    }
}

fn host_checks(firecracker_dir: &Path) -> Vec<Check> {
    let describe = |program: Program| format!("{} at {}", program.version, program.path.display());
    let (kvm, firecracker) = (aenv_host::kvm(), aenv_host::firecracker(firecracker_dir));
    let (needs_qemu, needs_small_pages) = match kvm.is_ok() && firecracker.is_ok() {
        true => (Verdict::Note, Verdict::Fail),
        false => (Verdict::Fail, Verdict::Note),
    };
    let ublk = aenv_host::ublk().and_then(|()| aenv_host::ublk_is_safe());
    let small_pages = aenv_host::small_tmpfs_pages().map(|()| "a tmpfs can do without huge pages".to_owned());
    let start_speed = kvm.is_ok().then(|| aenv_host::kvm_start_speed().map(|()| "KVM makes a VM at once".to_owned()));
    let mut checks = vec![
        check("kernel", Verdict::Fail, aenv_host::kernel().map(|version| format!("Linux {version}"))),
        check("cgroups", Verdict::Fail, aenv_host::cgroup_root().map(|root| format!("v2 at {}", root.display()))),
        check("fuse", Verdict::Fail, aenv_host::fuse().map(|()| "/dev/fuse is there".to_owned())),
        check("tun", Verdict::Fail, aenv_host::tun().map(|()| "/dev/net/tun is there".to_owned())),
        check("kvm", Verdict::Note, kvm.map(|()| "a trial guest ran".to_owned())),
        check("firecracker", Verdict::Note, firecracker.map(describe)),
        check("qemu", needs_qemu, aenv_host::qemu().map(describe)),
        check("ublk", Verdict::Note, ublk.map(|()| format!("{} is there", aenv_host::UBLK_CONTROL))),
        check("recovery", Verdict::Note, aenv_host::recovery().map(|()| "guests outlive a killed daemon".to_owned())),
        check("limits", Verdict::Note, aenv_host::controllers().map(|()| aenv_host::CONTROLLERS.join(", "))),
        check("tmpfs", needs_small_pages, small_pages),
    ];
    checks.extend(start_speed.map(|outcome| check("kvm speed", Verdict::Note, outcome)));
    checks
}

async fn node_checks() -> Vec<Check> {
    let asking = async {
        let api = Api::new(Credentials::load()?);
        Ok::<_, aenv_cli::error::Error>((api.node().await?, api))
    };
    let (node, api) = match asking.await {
        Ok(answer) => answer,
        Err(error) => {
            let unmet =
                UnmetRequirement { found: error.to_string(), remedy: "start a node, and sign in with `aenv auth`" };
            return vec![check("node", Verdict::Fail, Err(unmet))];
        }
    };
    let vmm = format!("{} {}, because {}", node.vmm, node.vmm_version, node.vmm_reason);
    let vmm = match node.emulated {
        true => Err(UnmetRequirement {
            found: format!("emulating on {vmm}"),
            remedy: "for speed and isolation, use a host with KVM",
        }),
        false => Ok(vmm),
    };
    let mut checks = vec![
        check("node", Verdict::Fail, Ok(format!("aenv {} at {}", node.version, api.credentials().url))),
        check("node vmm", Verdict::Note, vmm),
        check("node disks", Verdict::Note, Ok(format!("{}, because {}", node.disks, node.disks_reason))),
    ];
    for template in node.templates {
        let (verdict, remedy) = match template.status {
            DefaultTemplateState::Building => (Verdict::Note, "wait for it"),
            DefaultTemplateState::Ready | DefaultTemplateState::Error => {
                (Verdict::Fail, "remove the cause, then restart aenv-server")
            }
        };
        let outcome =
            template.detail.map_or(Ok(template.status.to_string()), |found| Err(UnmetRequirement { found, remedy }));
        checks.push(check(&format!("template {}", template.name), verdict, outcome));
    }
    checks
}

/// Prints all checks, and returns true if none failed.
pub async fn run(firecracker_dir: &Path, json: bool) -> io::Result<bool> {
    let mut checks = host_checks(firecracker_dir);
    checks.extend(node_checks().await);
    let mut out = io::stdout();
    if json {
        writeln!(out, "{}", serde_json::to_string_pretty(&checks)?)?;
    } else {
        let width = checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
        for Check { name, verdict, found, fix } in &checks {
            let verdict = match verdict {
                Verdict::Ok => "ok",
                Verdict::Note => "note",
                Verdict::Fail => "FAIL",
            };
            writeln!(out, "{verdict:4}  {name:width$}  {found}")?;
            if let Some(fix) = fix {
                writeln!(out, "{:4}  {:width$}  fix: {fix}", "", "")?;
            }
        }
    }
    Ok(checks.iter().all(|check| check.verdict != Verdict::Fail))
}

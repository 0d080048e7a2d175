//! `aenv prepare` runs the scripts that make the files that a node needs besides its programs. The scripts are embedded
//! in this program, so that it needs no source checkout.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use aenv_cli::error::Result;
use clap::{Args, ValueEnum};

macro_rules! files {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../packaging/", $name)))),*] };
}

const FILES: &[(&str, &str)] =
    files!["prepare.sh", "common.sh", "guest.sh", "images.sh", "interpreter-requirements.txt", "firecracker.sh"];

#[derive(Args)]
pub struct Options {
    /// Make only these. Without it, Firecracker is left out where KVM does not work.
    #[arg(long, value_name = "PART,...", value_delimiter = ',')]
    only: Vec<Part>,
    /// The guest agent's program [default: aenv-guest-agent beside this one]
    #[arg(long)]
    agent: Option<PathBuf>,
    #[arg(long, env = "AENV_GUEST_DIR", default_value = "/var/lib/aenv/guest")]
    guest_dir: PathBuf,
    #[arg(long, env = "AENV_FIRECRACKER_DIR", default_value = aenv_host::FIRECRACKER_DIR)]
    firecracker_dir: PathBuf,
}

#[derive(ValueEnum, Clone, Copy, PartialEq)]
enum Part {
    Guest,
    Images,
    Firecracker,
}

pub fn run(Options { only, agent, guest_dir, firecracker_dir }: Options) -> Result<u8> {
    let folder = tempfile::tempdir()?;
    for (name, content) in FILES {
        fs::write(folder.path().join(name), content)?;
    }
    let is_wanted = |part: &&Part| match only.is_empty() {
        true => **part != Part::Firecracker || aenv_host::kvm().is_ok(),
        false => only.contains(part),
    };
    let parts = Part::value_variants().iter().filter(is_wanted).filter_map(Part::to_possible_value);
    let status = Command::new("bash")
        .arg(folder.path().join("prepare.sh"))
        .args([agent.unwrap_or(env::current_exe()?.with_file_name("aenv-guest-agent")), guest_dir, firecracker_dir])
        .args(parts.map(|part| part.get_name().to_owned()))
        .status()?;
    Ok(u8::from(!status.success()))
}

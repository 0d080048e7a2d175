//! The command line of the commands about images, templates and the store.

use std::path::PathBuf;

use aenv_api_types::Drive;
use clap::{Args, Subcommand, value_parser};

use crate::arguments::seconds;

#[derive(Args)]
pub struct Pull {
    /// An image in a registry, an archive from `docker save` or in OCI's format, or a folder in OCI's layout.
    #[arg(value_name = "IMAGE|ARCHIVE|FOLDER")]
    pub source: String,
    /// The template's name. By default, the last part of the image's, with its tag.
    #[arg(long, value_name = "NAME[:TAG]")]
    pub name: Option<String>,
    /// Which image to take from an archive or a folder that has several.
    #[arg(long, value_name = "NAME")]
    pub image: Option<String>,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Args)]
pub struct Build {
    /// The folder that COPY reads from.
    #[arg(default_value = ".")]
    pub context: PathBuf,
    /// The template's name.
    #[arg(long, value_name = "NAME[:TAG]", required_unless_present = "check")]
    pub name: Option<String>,
    /// Only check that the Dockerfile can be built. This needs no node, and reads no other file.
    #[arg(long)]
    pub check: bool,
    /// Build this stage instead of the last one.
    #[arg(long, value_name = "STAGE")]
    pub target: Option<String>,
    /// Give RUN --mount=type=secret a value: that of a file, or of this shell's variable. May be repeated.
    #[arg(long, value_name = "id=ID[,src=FILE|,env=NAME]", value_parser = secret)]
    pub secret: Vec<Secret>,
    /// The Dockerfile, or - for standard input. By default, CONTEXT/Dockerfile.
    #[arg(short, long)]
    pub file: Option<PathBuf>,
    /// Give an ARG a value; with no value, that of this shell's variable. May be repeated.
    #[arg(long, value_name = "NAME[=VALUE]")]
    pub build_arg: Vec<String>,
    /// Run every step, even those that are cached.
    #[arg(long)]
    pub no_cache: bool,
    /// A further tag for this build. May be repeated.
    #[arg(long)]
    pub tag: Vec<String>,
    /// How long one step may take: seconds, or like 90s, 10m, 2h. By default, the node's limit.
    #[arg(long, value_name = "DURATION", value_parser = limit)]
    pub step_timeout: Option<u64>,
    #[command(flatten)]
    pub settings: Settings,
}

/// With neither a file nor a variable, the value is that of the variable that has the id as its name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Secret {
    pub id: String,
    pub file: Option<PathBuf>,
    pub variable: Option<String>,
}

/// What `pull` and `build` have in common.
#[derive(Args)]
pub struct Settings {
    #[command(flatten)]
    pub sizes: Sizes,
    /// Do not run the image's ENTRYPOINT, and do not wait for its HEALTHCHECK.
    #[arg(long)]
    pub no_entrypoint: bool,
    /// A shell command that is already running in each new sandbox, in place of the image's ENTRYPOINT.
    #[arg(long, value_name = "COMMAND")]
    pub start_cmd: Option<String>,
    /// A shell command to repeat until it succeeds, before the template is saved.
    #[arg(long, value_name = "COMMAND")]
    pub ready_cmd: Option<String>,
    #[command(flatten)]
    pub account: Account,
}

#[derive(Args, Clone, Copy)]
#[group(id = "vm_size")]
pub struct Sizes {
    /// How many CPUs.
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    pub cpus: Option<u32>,
    /// Its memory: MiB, or like 512M, 4G.
    #[arg(long, value_name = "SIZE", value_parser = mebibytes)]
    pub memory: Option<u32>,
    /// Its disk: MiB, or like 512M, 4G.
    #[arg(long, value_name = "SIZE", value_parser = mebibytes)]
    pub disk: Option<u32>,
}

#[derive(Args)]
pub struct Account {
    /// Sign in to the registry as this user, instead of as Docker's config file says.
    #[arg(long, requires = "password_stdin")]
    pub username: Option<String>,
    /// Read that user's password or token from standard input.
    #[arg(long, requires = "username")]
    pub password_stdin: bool,
}

#[derive(Args)]
pub struct SandboxSource {
    /// A template, or a snapshot's id or name.
    #[arg(default_value = "base")]
    pub template: String,
    /// Start from this image in a registry instead. The node converts it first, unless it has before.
    #[arg(long, conflicts_with = "template")]
    pub image: Option<String>,
    /// Do not run that image's ENTRYPOINT, and do not wait for its HEALTHCHECK.
    #[arg(long)]
    pub no_entrypoint: bool,
    #[command(flatten)]
    pub sizes: Sizes,
    /// Add an image as a drive, read-only unless rw is given. May be repeated: they are /dev/vdb and on.
    #[arg(long, value_name = "IMAGE[,at=PATH][,rw][,size=SIZE]", value_parser = drive)]
    pub drive: Vec<Drive>,
}

#[derive(Subcommand)]
pub enum TemplateCommand {
    /// List the templates, by name.
    Ls {
        #[arg(long)]
        json: bool,
        /// Print only their names.
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
    },
    /// Delete templates. What was started from them is not harmed.
    #[command(visible_alias = "delete")]
    Rm {
        /// Names or ids. NAME:TAG removes only that tag.
        #[arg(required = true, value_parser = crate::arguments::id)]
        templates: Vec<String>,
    },
    /// Make a template, a snapshot or an image ready to start, and fetch all of it into the node's cache.
    Warm {
        /// Names or ids, or docker://IMAGE.
        #[arg(required = true, value_parser = crate::arguments::id)]
        templates: Vec<String>,
        /// Prepare an image for `aenv start --no-entrypoint`.
        #[arg(long)]
        no_entrypoint: bool,
        #[command(flatten)]
        sizes: Sizes,
        /// A drive that its sandboxes will have, as for `aenv start`. May be repeated.
        #[arg(long, value_name = "IMAGE[,at=PATH][,rw][,size=SIZE]", value_parser = drive)]
        drive: Vec<Drive>,
    },
}

#[derive(Subcommand)]
pub enum StoreCommand {
    /// Show where the store is, this node's traffic with it, and how full its cache is.
    Status {
        #[arg(long)]
        json: bool,
    },
    /// Delete from the store what no template, snapshot or sandbox needs.
    Gc {
        /// Only say what would be deleted.
        #[arg(long)]
        dry_run: bool,
        /// Keep whatever is younger than this: seconds, or like 90s, 10m, 2h.
        #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = seconds)]
        min_age: u64,
        /// Keep converted layers and cached build steps this long, even if nothing uses them.
        #[arg(long, value_name = "DURATION", default_value = "168h", value_parser = seconds)]
        keep_cache: u64,
        #[arg(long)]
        json: bool,
    },
}

fn limit(text: &str) -> Result<u64, String> {
    Some(seconds(text)?).filter(|seconds| *seconds > 0).ok_or_else(|| "expected at least 1 second".to_owned())
}

fn mebibytes(text: &str) -> Result<u32, String> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let factor = match &*unit.to_ascii_lowercase() {
        "" | "m" | "mb" | "mib" => Some(1),
        "g" | "gb" | "gib" => Some(1024),
        _ => None,
    };
    let size = || number.parse::<u32>().ok()?.checked_mul(factor?).filter(|size| *size > 0);
    size().ok_or_else(|| "expected whole MiB above 0, or a size like 512M or 4G".to_owned())
}

fn secret(text: &str) -> Result<Secret, String> {
    let (mut secret, mut is_variable) = (Secret::default(), false);
    for part in text.split(',') {
        match part.split_once('=') {
            Some(("id", id)) => secret.id = id.to_owned(),
            Some(("src" | "source", path)) => secret.file = Some(path.into()),
            Some(("env", name)) => secret.variable = Some(name.to_owned()),
            Some(("type", kind @ ("env" | "file"))) => is_variable = kind == "env",
            // The part is not repeated, as it may be the secret itself.
            _ => return Err("expected id=ID, and perhaps src=FILE or env=NAME".to_owned()),
        }
    }
    if is_variable && let Some(name) = secret.file.take() {
        secret.variable.get_or_insert(name.display().to_string());
    }
    match secret {
        Secret { file: Some(_), variable: Some(_), .. } => Err("expected either src=FILE or env=NAME".to_owned()),
        _ if secret.id.is_empty() => Err("expected id=ID".to_owned()),
        _ => Ok(secret),
    }
}

fn drive(text: &str) -> Result<Drive, String> {
    let mut parts = text.split(',');
    let image = parts.next().unwrap_or_default().to_owned();
    let mut drive = Drive { image, mount_path: None, read_only: Some(true), size_mb: None, image_registry: None };
    for part in parts {
        match part.split_once('=') {
            Some(("at", path)) if path.starts_with('/') => drive.mount_path = Some(path.to_owned()),
            Some(("size", size)) => drive.size_mb = Some(mebibytes(size)?),
            None if matches!(part, "ro" | "rw") => drive.read_only = Some(part == "ro"),
            _ => return Err(format!("{part:?} is none of at=/ABSOLUTE/PATH, rw, ro and size=SIZE")),
        }
    }
    Ok(drive)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_in_mebibytes() {
        assert_eq!(["512", "512M", "4g", "2GiB"].map(mebibytes), [Ok(512), Ok(512), Ok(4096), Ok(2048)]);
        assert!(["0", "-1", "1.5G", "G", "4T", "9999999G", ""].map(mebibytes).iter().all(Result::is_err));
    }

    #[test]
    fn a_secret_is_given_as_to_docker() {
        let of_variable = Secret { id: "a".into(), file: None, variable: Some("B".into()) };
        assert_eq!(["id=a,env=B", "type=env,id=a,src=B"].map(secret), [Ok(of_variable.clone()), Ok(of_variable)]);
        assert_eq!(secret("id=a,source=b").unwrap().file, Some("b".into()));
        assert!(["a", "src=b", "id=a,src=b,env=c", "id=a,value=b"].map(secret).iter().all(Result::is_err));
    }

    #[test]
    fn a_drive_is_read_only_unless_asked() {
        let fields = |text| drive(text).map(|one| (one.image, one.read_only, one.size_mb, one.mount_path));
        assert_eq!(fields("data:1"), Ok(("data:1".into(), Some(true), None, None)));
        assert_eq!(
            fields("data,size=1G,rw,at=/a=b"),
            Ok(("data".into(), Some(false), Some(1024), Some("/a=b".into())))
        );
        assert!(["data,at=mnt", "data,rw=1", "data,size=big", "data,"].map(drive).iter().all(Result::is_err));
    }
}

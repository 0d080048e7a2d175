//! Makes `/bin/bash -l`, which is how the SDKs run everything, work in any image and keep the image's `PATH`.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use tokio::process::Command;

use crate::accounts::User;
use crate::child::{self, Terminal};
use crate::error::{Context, OsError};
use crate::sandbox::{DEFAULT_PATH, Variables};

pub const BASH: &str = "/bin/bash";
const OWN_BASH: &str = "/.aenv/bash";
const APPLETS: &str = "/.aenv/applets";
const STAND_INS: &str = "/.aenv/stand-ins";
const LOGIN: &str = "/.aenv/login.sh";

/// Writes into the initramfs, so it comes before the root disk is entered.
pub fn install_scripts() -> Result<(), OsError> {
    fs::create_dir_all(STAND_INS).context(format_args!("create {STAND_INS}"))?;
    for (path, text) in [
        (LOGIN.to_owned(), include_str!("../shell/login.sh")),
        (format!("{STAND_INS}/curl"), include_str!("../shell/curl.sh")),
        (format!("{STAND_INS}/pgrep"), include_str!("../shell/pgrep.sh")),
        (format!("{STAND_INS}/ss"), include_str!("../shell/ss.sh")),
    ] {
        let file = OpenOptions::new().write(true).create_new(true).mode(0o755).open(&path);
        file.and_then(|mut file| file.write_all(text.as_bytes())).context(format_args!("write {path}"))?;
    }
    Ok(())
}

pub fn image_has_bash() -> bool {
    Path::new(BASH).exists()
}

/// The stock ready commands also call `grep` and `sleep`, which are among the applets.
pub fn add_ready_tools(environment: &mut Variables) {
    extend_path(environment, STAND_INS);
    extend_path(environment, APPLETS);
}

/// Like [`child::command`]. It looks at the image each time, since a command may install a shell.
pub fn command(
    program: &str,
    arguments: &[String],
    user: &User,
    mut environment: Variables,
    terminal: Terminal,
) -> Command {
    if !Path::new("/bin/sh").exists() {
        extend_path(&mut environment, APPLETS);
    }
    let is_bash = program == BASH;
    let has_own_path = environment.get("PATH").is_some_and(|path| path != DEFAULT_PATH);
    let option = if is_bash && has_own_path { divert_login(arguments, &mut environment, LOGIN) } else { None };
    let file = if is_bash && !image_has_bash() { OWN_BASH } else { program };
    let mut command = child::command(file, user, &environment, terminal);
    command.arg0(program).args(option).args(arguments);
    command
}

fn extend_path(environment: &mut Variables, folder: &str) {
    let path = environment.entry("PATH".into()).or_default();
    if !path.split(':').any(|known| known == folder) {
        *path = if path.is_empty() { folder.into() } else { format!("{path}:{folder}") };
    }
}

/// Returns the option with which a login shell reads `script` and nothing else. An interactive one does that only in
/// POSIX mode, which the script then leaves.
fn divert_login(arguments: &[String], environment: &mut Variables, script: &str) -> Option<&'static str> {
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let (option, hook) = match arguments[..] {
        ["-l", "-c", ..] | ["-lc", ..] => ("--noprofile", "BASH_ENV"),
        ["-i", "-l"] | ["-l", "-i"] => ("--posix", "ENV"),
        _ => return None,
    };
    // In POSIX mode from the start, bash reads no login file, and so nothing resets PATH.
    if environment.contains_key("POSIXLY_CORRECT") {
        return None;
    }
    if let Some(own) = environment.insert(hook.into(), script.into()) {
        environment.insert("AENV_HOOK".into(), own);
    }
    Some(option)
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    const REPORT: &str = "shopt -q login_shell && ! shopt -qo posix && echo \"$PATH ${BASH_ENV-}${ENV-}${AENV_HOOK-}\"";

    fn after_login(profile: &str, arguments: &[&str]) -> String {
        let home = tempfile::tempdir().unwrap();
        let at = |name| home.path().join(name).into_os_string().into_string().unwrap();
        fs::write(at("login"), include_str!("../shell/login.sh").replace("/etc/profile", &at("profile"))).unwrap();
        fs::write(at("profile"), profile).unwrap();
        fs::write(at(".profile"), "PATH=/mine:$PATH").unwrap();
        fs::write(at("input"), REPORT).unwrap();

        let mut environment = Variables::from([("PATH".into(), "/my venv:/bin".into()), ("HOME".into(), at(""))]);
        let arguments: Vec<String> = arguments.iter().map(|&argument| argument.into()).collect();
        let option = divert_login(&arguments, &mut environment, &at("login"));
        // A session of its own keeps an interactive shell away from the terminal of whoever runs the tests.
        let mut bash = Command::new("/usr/bin/setsid");
        bash.args(["--wait", BASH]).args(option).args(arguments).env_clear().envs(environment);
        let output = bash.stdin(fs::File::open(at("input")).unwrap()).stderr(Stdio::null()).output().unwrap();
        String::from_utf8(output.stdout).unwrap().lines().next().unwrap().trim_end().to_owned()
    }

    #[test]
    fn path_survives_a_reset_and_keeps_its_extensions() {
        for arguments in [&["-l", "-c", REPORT][..], &["-i", "-l"]] {
            for start in ["", "PATH=/usr/local/bin:/usr/bin:/bin:/usr/games"] {
                let profile = format!("{start}\nPATH=/first:$PATH:/last");
                assert_eq!(after_login(&profile, arguments), "/mine:/first:/my venv:/bin:/last");
            }
        }
    }
}

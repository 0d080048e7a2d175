//! Makes `/bin/bash -l`, which is how the SDKs run everything, work in any image and give what `bash -c` would.
//!
//! The shell is not a login shell, since that would run `.bash_logout`. Our scripts read the login files for it.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use aenv_proto::guest::OWN_BASH;

use crate::error::{Context, OsError};
use crate::execution::Program;
use crate::sandbox::Variables;

pub const BASH: &str = "/bin/bash";
const APPLETS: &str = "/.aenv/applets";
const STAND_INS: &str = "/.aenv/stand-ins";
const SCRIPTS: [(&str, &str); 8] = [
    ("/.aenv/command.sh", include_str!("../shell/command.sh")),
    ("/.aenv/terminal.sh", include_str!("../shell/terminal.sh")),
    ("/.aenv/profiles.sh", include_str!("../shell/profiles.sh")),
    ("/.aenv/options.sh", include_str!("../shell/options.sh")),
    ("/.aenv/path.sh", include_str!("../shell/path.sh")),
    ("/.aenv/stand-ins/curl", include_str!("../shell/curl.sh")),
    ("/.aenv/stand-ins/pgrep", include_str!("../shell/pgrep.sh")),
    ("/.aenv/stand-ins/ss", include_str!("../shell/ss.sh")),
];

/// Call this before entering the root disk, because it writes into the initramfs.
pub fn install_scripts() -> Result<(), OsError> {
    fs::create_dir_all(STAND_INS).context(format_args!("create {STAND_INS}"))?;
    for (path, text) in SCRIPTS {
        let file = OpenOptions::new().write(true).create_new(true).mode(0o755).open(path);
        file.and_then(|mut file| file.write_all(text.as_bytes())).context(format_args!("write {path}"))?;
    }
    Ok(())
}

pub fn image_has_bash() -> bool {
    Path::new(BASH).exists()
}

/// Adds the applets to `PATH`, because E2B's standard ready commands also call `grep` and `sleep`.
pub fn add_ready_tools(environment: &mut Variables) {
    extend_path(environment, STAND_INS);
    extend_path(environment, APPLETS);
}

/// Adds the applets to `PATH` if the image has no shell.
pub fn add_missing_shell(environment: &mut Variables) {
    if !Path::new("/bin/sh").exists() {
        extend_path(environment, APPLETS);
    }
}

/// Adapts a program to the shells that the image has. It looks each time, since a command may install a shell.
pub fn adapt(program: &mut Program) {
    add_missing_shell(&mut program.environment);
    if program.name == BASH {
        let arguments = program.arguments.iter().map(String::as_str).collect();
        program.arguments = replace_login(arguments, &mut program.environment).into_iter().map(str::to_owned).collect();
        if !image_has_bash() {
            program.file = OWN_BASH.to_owned();
        }
    }
}

fn extend_path(environment: &mut Variables, folder: &str) {
    let path = environment.entry("PATH".into()).or_default();
    if !path.split(':').any(|known| known == folder) {
        *path = if path.is_empty() { folder.into() } else { format!("{path}:{folder}") };
    }
}

/// Turns the arguments of a login shell into those of a plain one that reads a script of ours first.
fn replace_login<'a>(arguments: Vec<&'a str>, environment: &mut Variables) -> Vec<&'a str> {
    // `--norc` is needed because bash reads `.bashrc` in place of `BASH_ENV` if it believes that sshd runs it.
    let (plain, hook, script) = match &arguments[..] {
        ["-l", "-c", rest @ ..] | ["-lc", rest @ ..] => ([&["--norc", "-c"], rest].concat(), "BASH_ENV", "command"),
        ["-l"] => (vec!["--norc"], "BASH_ENV", "command"),
        ["-i", "-l"] | ["-l", "-i"] => (vec!["--posix", "-i"], "ENV", "terminal"),
        _ => return arguments,
    };
    // In POSIX mode from the start, bash reads no login file either.
    if !environment.contains_key("POSIXLY_CORRECT")
        && let Some(own) = environment.insert(hook.into(), format!("/.aenv/{script}.sh"))
    {
        environment.insert("AENV_HOOK".into(), own);
    }
    plain
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Runs bash with `profile` as the system's, and gives its exit code, output and errors. `text` is its input too.
    fn run(profile: &str, options: &[&str], text: &str) -> (i32, String, String) {
        let home = tempfile::tempdir().unwrap();
        let at = |name: &str| home.path().join(name).into_os_string().into_string().unwrap();
        let moved = |text: &str| text.replace("/etc/profile", &at("profile")).replace("/.aenv/", &at(""));
        for (path, script) in &SCRIPTS[..5] {
            fs::write(moved(path), moved(script)).unwrap();
        }
        let own = [(".profile", "PATH=/mine:$PATH"), (".bash_logout", "echo bye; false"), ("input", text)];
        for (name, content) in own.into_iter().chain([("profile", profile)]) {
            fs::write(at(name), content).unwrap();
        }

        let mut environment = Variables::from([("PATH".into(), "/my venv:/bin".into()), ("HOME".into(), at(""))]);
        let arguments = options.iter().copied().chain(options.contains(&"-c").then_some(text)).collect();
        let arguments = replace_login(arguments, &mut environment);
        let environment = environment.iter().map(|(name, value)| (name, moved(value)));
        // A session of its own keeps an interactive shell away from the terminal of whoever runs the tests.
        let mut bash = Command::new("/usr/bin/setsid");
        bash.args(["--wait", BASH]).args(arguments).env_clear().envs(environment).current_dir("/usr");
        let output = bash.stdin(fs::File::open(at("input")).unwrap()).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
    }

    #[test]
    fn path_survives_a_reset_and_keeps_its_extensions() {
        let report = r#"set -e; shopt -qo posix || echo "$PATH ${BASH_ENV-}${ENV-}${AENV_HOOK-}"; exit 0"#;
        for options in [&["-l", "-c"][..], &["-l"], &["-i", "-l"]] {
            for start in ["", "PATH=/usr/local/bin:/usr/bin:/bin:/usr/games"] {
                let (code, output, _) = run(&format!("{start}\nPATH=/first:$PATH:/last"), options, report);
                assert_eq!((code, output.as_str()), (0, "/mine:/first:/my venv:/bin:/last \n"), "{options:?}");
            }
        }
    }

    #[test]
    fn a_profile_gives_a_command_variables_and_changes_nothing_else() {
        let report = r#"echo "$- $# $0 $PWD ${IFS@Q} $SHELLOPTS $BASHOPTS"; trap; jobs; read -r; false"#;
        let (_, plain, _) = run("", &["-c"], report);
        for mischief in [
            "echo noise; echo more >&2; cat",
            "set -euxfC -o pipefail; shopt -s nullglob; shopt -u sourcepath; false",
            "cd /; umask 077; IFS=,; set -- a b",
            "trap 'echo late; exit 9' EXIT ERR TERM",
            "sleep 2 &",
            "cd /; exit 0",
            "set -u; echo $unset",
            "cd /; : ${unset?}",
            "exec true",
            "exec >/dev/null",
            "if then",
        ] {
            let text = format!("{report}; echo $GIVEN; umask; exit 3");
            let outcome = run(&format!("export GIVEN=yes\n{mischief}"), &["-l", "-c"], &text);
            assert_eq!(outcome, (3, format!("{plain}yes\n0022\n"), String::new()), "{mischief}");
        }
    }
}

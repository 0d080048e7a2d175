//! Starts a command on pipes or on a terminal.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::pipe::PipeFlags;
use rustix::pty::OpenptFlags;
use rustix::termios::{self, InputModes, OptionalActions, Winsize};
use tokio::process::{Child, Command};

use super::messages::{Size, Source, Start};
use crate::accounts::User;
use crate::child::{Channel, Terminal};
use crate::envd::caller::Caller;
use crate::envd::error::ApiError;
use crate::error::Context;
use crate::sandbox::check_variables;
use crate::shell;
use crate::shortage::Leader;

pub struct Launched {
    pub child: Child,
    pub ends: Ends,
    pub leader: Leader,
    /// The sandbox's when it started.
    pub branch: u64,
}

/// The agent's ends of a process's standard streams.
pub enum Ends {
    Pipes { stdin: Option<Channel>, stdout: Channel, stderr: Channel },
    Terminal(Channel),
}

pub struct Output {
    pub source: Source,
    pub channel: Arc<Channel>,
}

pub fn launch(caller: &Caller, request: &Start) -> Result<Launched, ApiError> {
    let config = &request.process;
    check_variables(&config.envs)?;
    let mut environment = caller.settings.environment(&caller.user);
    environment.extend(config.envs.clone());

    let terminal = if request.pty.is_some() { Terminal::Stdin } else { Terminal::None };
    let mut command = shell::command(&config.cmd, &config.args, &caller.user, environment, terminal);
    command.current_dir(working_directory(caller, config.cwd.as_deref().unwrap_or_default())?);
    let ends = match request.pty {
        Some(pty) => open_terminal(&mut command, &caller.user, pty.size).context("open a terminal")?,
        None => open_pipes(&mut command, &caller.user, request.stdin.unwrap_or(true)).context("open pipes")?,
    };
    let (child, leader) =
        Leader::spawn(&mut command).context(format_args!("start {:?}", config.cmd)).map_err(|error| {
            match error.source.kind() {
                // As `not_found`, a missing program would read as a missing process or sandbox.
                ErrorKind::NotFound | ErrorKind::PermissionDenied | ErrorKind::ArgumentListTooLong => {
                    ApiError::NotStartable(error)
                }
                _ => error.into(),
            }
        })?;
    Ok(Launched { child, ends, leader, branch: caller.settings.branch })
}

fn working_directory(caller: &Caller, requested: &str) -> Result<PathBuf, ApiError> {
    match caller.resolve(requested) {
        folder if folder.is_dir() => Ok(folder),
        // System accounts often have no home, and nobody asked for that one.
        _ if requested.is_empty() && caller.settings.workdir().is_none() => Ok("/".into()),
        missing => Err(ApiError::BadCwd(missing)),
    }
}

fn open_pipes(command: &mut Command, user: &User, with_stdin: bool) -> io::Result<Ends> {
    let pipe = || -> io::Result<(OwnedFd, OwnedFd)> {
        let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        // `echo > /dev/stderr` opens the pipe anew, which only its owner may do.
        fchown(&reader, Some(user.uid), Some(user.gid))?;
        Ok((reader, writer))
    };
    let ((stdout, child_stdout), (stderr, child_stderr)) = (pipe()?, pipe()?);
    command.stdout(child_stdout).stderr(child_stderr);
    let stdin = if with_stdin {
        let (child_stdin, writer) = pipe()?;
        command.stdin(child_stdin);
        Some(Channel::new(writer)?)
    } else {
        // Open for writing too, unlike the one that a shell gives to a background job.
        command.stdin(File::options().read(true).write(true).open("/dev/null")?);
        None
    };
    Ok(Ends::Pipes { stdin, stdout: Channel::new(stdout)?, stderr: Channel::new(stderr)? })
}

fn open_terminal(command: &mut Command, user: &User, size: Size) -> io::Result<Ends> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    let terminal = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    fchown(&terminal, Some(user.uid), None)?;
    let mut modes = termios::tcgetattr(&terminal)?;
    modes.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&terminal, OptionalActions::Now, &modes)?;
    set_size(&master, size)?;
    command.stdin(terminal.try_clone()?).stdout(terminal.try_clone()?).stderr(terminal);
    Channel::new(master).map(Ends::Terminal)
}

pub fn set_size(terminal: &OwnedFd, size: Size) -> io::Result<()> {
    Ok(termios::tcsetwinsize(terminal, Winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 })?)
}

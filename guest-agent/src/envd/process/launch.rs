//! Starts a command on pipes or on a terminal.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::sync::Arc;

use rustix::pty::OpenptFlags;
use rustix::termios::{self, InputModes, OptionalActions, Winsize};
use tokio::process::Child;

use super::messages::{Size, Source, Start};
use crate::accounts::User;
use crate::channel::Channel;
use crate::envd::error::ApiError;
use crate::error::Context;
use crate::execution::{ExecContext, Program, Streams};
use crate::exhaustion::Leader;
use crate::sandbox::check_variables;
use crate::shell;

pub struct Launched {
    pub child: Child,
    pub channels: Channels,
    pub leader: Leader,
    /// The sandbox's branch when the process started.
    pub branch: u64,
}

/// The agent's ends of a process's standard streams.
pub enum Channels {
    Pipes { stdin: Option<Channel>, stdout: Channel, stderr: Channel },
    Terminal(Channel),
}

pub struct Output {
    pub source: Source,
    pub channel: Arc<Channel>,
}

pub fn launch(context: &ExecContext, request: &Start) -> Result<Launched, ApiError> {
    let config = &request.process;
    check_variables(&config.envs)?;
    let mut environment = context.environment();
    environment.extend(config.envs.clone());

    let directory = context.working_directory(config.cwd.as_deref().unwrap_or_default()).map_err(ApiError::BadCwd)?;
    let mut program = Program::new(&config.cmd, &config.args, environment, directory);
    shell::adapt(&mut program);
    let (channels, streams) = match request.pty {
        Some(pty) => open_terminal(&context.user, pty.size).context("open a terminal")?,
        None => open_pipes(context, request.stdin.unwrap_or(true)).context("open pipes")?,
    };
    let (child, leader) =
        context.spawn(program, streams).context(format_args!("start {:?}", config.cmd)).map_err(|error| {
            match error.source.kind() {
                // This is not reported as `not_found`, because clients would take that for a missing process or
                // sandbox.
                ErrorKind::NotFound | ErrorKind::PermissionDenied | ErrorKind::ArgumentListTooLong => {
                    ApiError::NotStartable(error)
                }
                _ => error.into(),
            }
        })?;
    Ok(Launched { child, channels, leader, branch: context.settings.branch })
}

fn open_pipes(context: &ExecContext, with_stdin: bool) -> io::Result<(Channels, Streams)> {
    let ((stdout, child_stdout), (stderr, child_stderr)) = (context.pipe()?, context.pipe()?);
    let (stdin, child_stdin) = if with_stdin {
        let (reader, writer) = context.pipe()?;
        (Some(Channel::new(writer)?), reader.into())
    } else {
        // This is open for writing too, unlike the one that a shell gives to a background job.
        (None, File::options().read(true).write(true).open("/dev/null")?.into())
    };
    let streams = Streams::Separate { stdin: child_stdin, stdout: child_stdout.into(), stderr: child_stderr.into() };
    Ok((Channels::Pipes { stdin, stdout: Channel::new(stdout)?, stderr: Channel::new(stderr)? }, streams))
}

fn open_terminal(user: &User, size: Size) -> io::Result<(Channels, Streams)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    let terminal = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    fchown(&terminal, Some(user.uid), None)?;
    let mut modes = termios::tcgetattr(&terminal)?;
    modes.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&terminal, OptionalActions::Now, &modes)?;
    set_size(&master, size)?;
    Ok((Channels::Terminal(Channel::new(master)?), Streams::Terminal(terminal)))
}

pub fn set_size(terminal: &OwnedFd, size: Size) -> io::Result<()> {
    Ok(termios::tcsetwinsize(terminal, Winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 })?)
}

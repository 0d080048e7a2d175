//! Connects this program's terminal or pipes to a process in a sandbox.

use std::io::{self, IsTerminal, Read};

use aenv_cli::attached;
use aenv_cli::error::{Error, Result};
use aenv_cli::process::{Envd, Event, Launch, TerminalSize};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

const INPUT_CHUNK: usize = 64 << 10;
pub const INTERRUPTED: u8 = 130;

/// Puts the terminal in raw mode until this is dropped, so that keys go to the guest as they are typed.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}

pub fn size() -> TerminalSize {
    match termios::tcgetwinsize(io::stdout()) {
        Ok(size) if size.ws_col > 0 && size.ws_row > 0 => TerminalSize { columns: size.ws_col, rows: size.ws_row },
        _ => TerminalSize { columns: 80, rows: 24 },
    }
}

/// Describes a login shell. It is interactive on a terminal, and otherwise reads its commands from standard input.
pub fn shell() -> Launch {
    let mut launch = Launch { arguments: vec!["-l".to_owned()], stdin: true, ends_at_pause: true, ..Launch::default() };
    if io::stdin().is_terminal() && io::stdout().is_terminal() {
        launch.arguments.insert(0, "-i".to_owned());
        launch.terminal = Some(size());
        launch.env.insert("TERM".to_owned(), "xterm-256color".to_owned());
    }
    launch
}

/// Catches the signals that ask this program to end, from now on, and waits for one.
fn interruption() -> io::Result<impl Future<Output = ()>> {
    let mut interrupted = signal(SignalKind::interrupt())?;
    let mut terminated = signal(SignalKind::terminate())?;
    let mut hung_up = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupted.recv() => {}
            _ = terminated.recv() => {}
            _ = hung_up.recv() => {}
        }
    })
}

/// Runs `work` until a signal arrives. The signal drops `work`, so that its destructors can clean up.
pub async fn interruptible(work: impl Future<Output = Result<()>>) -> Result<()> {
    let interrupted = interruption()?;
    tokio::select! {
        outcome = work => outcome,
        () = interrupted => Err(Error::Interrupted),
    }
}

/// Runs a process to its end, and returns its exit status. This program kills the process if it gets a signal or cannot
/// write the output. If the sandbox is unreachable, the process keeps running.
pub async fn attach(envd: &Envd, launch: Launch) -> Result<u8> {
    let (on_terminal, with_input) = (launch.terminal.is_some(), launch.stdin);
    let mut resized = signal(SignalKind::window_change())?;
    let interrupted = interruption()?;
    let (mut process, mut stdin) = attached::start(envd, launch).await?;
    let pid = process.pid();
    let _raw = on_terminal.then(RawMode::enter).transpose()?;

    let output = async {
        loop {
            match process.next().await? {
                Event::Stdout(data) => show(tokio::io::stdout(), &data).await?,
                Event::Stderr(data) => show(tokio::io::stderr(), &data).await?,
                Event::Exit(status) => return Ok(u8::try_from(status).unwrap_or(u8::MAX)),
            }
        }
    };
    // A process that has closed its input or exited accepts no more input. That is not an error, because the output
    // stream reports how the process ended.
    let input = async {
        if with_input {
            let mut chunks = read_input();
            while let Some(chunk) = chunks.recv().await
                && let Ok(chunk) = chunk
                && stdin.send(&chunk).await?
            {}
            stdin.close().await?;
        }
        Ok(())
    };
    let resizing = async {
        while on_terminal && resized.recv().await.is_some() {
            let _ = envd.resize(pid, size()).await;
        }
        std::future::pending().await
    };
    let cut_short: Result<u8> = tokio::select! {
        outcome = output => match outcome {
            Err(Error::Io(error)) => Err(error.into()),
            outcome => return outcome,
        },
        Err(error) = input => return Err(error),
        never = resizing => never,
        () = interrupted => Ok(INTERRUPTED),
    };
    let _ = tokio::time::timeout(std::time::Duration::from_secs(10), envd.kill(pid)).await;
    cut_short
}

async fn show(mut out: impl AsyncWrite + Unpin, data: &[u8]) -> io::Result<()> {
    out.write_all(data).await?;
    out.flush().await
}

/// Reads standard input on a plain thread, because at exit the runtime would wait for a read that never returns.
pub fn read_input() -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (sender, chunks) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut buffer = vec![0; INPUT_CHUNK];
        loop {
            let chunk = match io::stdin().read(&mut buffer) {
                Ok(0) => return,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                read => read.map(|count| buffer[..count].to_vec()),
            };
            let failed = chunk.is_err();
            if sender.blocking_send(chunk).is_err() || failed {
                return;
            }
        }
    });
    chunks
}

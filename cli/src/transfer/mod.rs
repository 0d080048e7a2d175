//! `aenv upload` and `aenv download`. A file goes through the file service, and a folder through the guest's `tar`.

mod download;
mod unpack;
mod upload;

use std::io;
use std::path::Path;

use aenv_cli::error::{Error, Result};
use aenv_cli::process::{Event, Launch, Process};
use tokio::io::{AsyncWrite, AsyncWriteExt};

pub use self::download::download;
pub use self::upload::upload;

/// This argument selects standard input or output instead of a local path.
const STANDARD: &str = "-";
const CHUNK: usize = 1 << 20;
/// An error message includes at most this many bytes of a helper's standard error.
const MAX_STDERR_BYTES: usize = 4 << 10;

fn local(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Error {
    move |source| Error::Local { action, path: path.to_owned(), source }
}

/// Returns the name that a source gets inside a destination folder. A source like `.` or `app/.` has no name, and
/// stands for its contents.
fn name_of(source: &str) -> Option<&str> {
    source.trim_end_matches('/').rsplit('/').next().filter(|name| !matches!(*name, "" | "." | ".." | "~"))
}

/// Describes a helper command in the guest. It avoids a login shell, whose profile might print into an archive. `PATH`
/// includes the agent's tools, in case the image lacks them.
fn helper(user: Option<&str>, words: &[&str]) -> Launch {
    let script = r#"unset TAR_OPTIONS; PATH=$PATH:/.aenv/applets; exec "$@""#;
    let arguments = ["-c", script, "aenv"].iter().chain(words).map(|&word| word.to_owned()).collect();
    Launch { arguments, user: user.map(str::to_owned), ..Launch::default() }
}

/// Passes a helper's output on until it ends. Any status but 0 is an error.
async fn drain(name: &str, mut process: Process, mut out: impl AsyncWrite + Unpin) -> Result<()> {
    let mut captured = Vec::new();
    loop {
        match process.next().await? {
            Event::Stdout(data) => out.write_all(&data).await?,
            Event::Stderr(data) => captured.extend(data.iter().take(MAX_STDERR_BYTES - captured.len())),
            Event::Exit(0) => return Ok(out.flush().await?),
            Event::Exit(status) => {
                let stderr = String::from_utf8_lossy(&captured).trim_end().to_owned();
                return Err(Error::Command { command: name.to_owned(), status, stderr });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::name_of;

    #[test]
    fn only_a_real_name_is_added_to_a_folder() {
        assert_eq!(["a", "/b/a", "b/a//"].map(name_of), [Some("a"); 3]);
        assert_eq!(["", "/", ".", "a/.", "a/..", "~"].map(name_of), [None; 6]);
    }
}

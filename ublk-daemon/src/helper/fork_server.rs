//! The fork server: a copy of this program with one thread, which forks a helper process for each job.
//!
//! A fork takes a fraction of the time that loading the program anew would. The daemon starts the server for its first
//! job, and again if it has died. The server ends when the daemon's end of their socket closes.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use nix::unistd::ForkResult;
use parking_lot::Mutex;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType,
};
use rustix::process::WaitOptions;

use super::SUCCESS;
use crate::error::{Context, Result};

/// A job travels as one message.
const MAX_JOB_BYTES: usize = 128 << 10;

/// The server's process, and the daemon's end of their socket.
static SERVER: Mutex<Option<(Child, OwnedFd)>> = Mutex::new(None);

/// Has a helper process run `job`, with these descriptors. Its standard input is otherwise empty.
pub(super) fn submit(job: &[u8], stderr: BorrowedFd, stdin: Option<BorrowedFd>) -> io::Result<()> {
    if job.len() > MAX_JOB_BYTES {
        return Err(Errno::MSGSIZE.into());
    }
    let descriptors = Vec::from_iter([stderr].into_iter().chain(stdin));
    let send = |socket: &OwnedFd| {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(&descriptors));
        retry_on_intr(|| rustix::net::sendmsg(socket, &[IoSlice::new(job)], &mut attached, SendFlags::NOSIGNAL))
            .map(drop)
    };
    let mut server = SERVER.lock();
    if let Some((process, socket)) = &mut *server {
        match send(socket) {
            Err(Errno::PIPE | Errno::CONNRESET) => drop(process.wait()),
            outcome => return Ok(outcome?),
        }
    }
    Ok(send(&server.insert(spawn()?).1)?)
}

fn spawn() -> io::Result<(Child, OwnedFd)> {
    let (ours, theirs) =
        rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("uvm-ublk-daemon").arg("helper").env_clear();
    Ok((command.stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?, ours))
}

/// Serves the socket on standard input until it closes. The process must have one thread, and must have opened nothing.
pub fn serve(work: fn(&[u8]) -> Result<()>) -> Result<()> {
    // Whatever the daemon's own parent left open must reach neither a VMM nor the holder.
    // SAFETY: this process has opened nothing yet, so no descriptor above the standard three has an owner in it.
    if unsafe { libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, 0) } != 0 {
        return Err(io::Error::last_os_error()).context(|| "close inherited descriptors");
    }
    let mut buffer = vec![0; MAX_JOB_BYTES];
    loop {
        let (length, descriptors) = receive(&mut buffer).context(|| "receive a job")?;
        if length == 0 {
            return Ok(());
        }
        // SAFETY: no other thread exists that could hold a lock.
        match unsafe { nix::unistd::fork() } {
            Ok(ForkResult::Child) => {
                let outcome = attach(descriptors).context(|| "pass on a helper's descriptors");
                let outcome = outcome.and_then(|()| work(&buffer[..length]));
                eprint!("{}", outcome.map_or_else(|error| error.to_string(), |()| SUCCESS.to_owned()));
                std::process::exit(0)
            }
            Ok(ForkResult::Parent { .. }) => {}
            Err(errno) => drop(rustix::io::write(&descriptors[0], format!("cannot fork: {errno}").as_bytes())),
        }
        drop(descriptors);
        // The last helper stays a zombie until the next job, which costs only its process id.
        while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
    }
}

fn receive(buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let message = retry_on_intr(|| {
        rustix::net::recvmsg(io::stdin(), &mut [IoSliceMut::new(buffer)], &mut attached, RecvFlags::CMSG_CLOEXEC)
    })?;
    let rights = |message| if let RecvAncillaryMessage::ScmRights(all) = message { Some(all) } else { None };
    Ok((message.bytes, attached.drain().filter_map(rights).flatten().collect()))
}

/// Makes these the standard error and input, and closes all else. No helper keeps the server's socket.
fn attach(descriptors: Vec<OwnedFd>) -> io::Result<()> {
    rustix::stdio::dup2_stderr(&descriptors[0])?;
    match descriptors.get(1) {
        Some(stdin) => Ok(rustix::stdio::dup2_stdin(stdin)?),
        None => Ok(rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?),
    }
}

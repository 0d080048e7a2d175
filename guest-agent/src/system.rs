//! State of the guest's kernel that the agent reads or sets.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};

use aenv_proto::guest::{Clock, Lag, STANDBY_FLAG};
use rustix::time::{ClockId, Timespec, clock_settime};

use crate::error::{Context, OsError};

const NANOS_PER_SECOND: u64 = 1_000_000_000;

/// From `linux/random.h`.
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

#[repr(C)]
struct RandPoolInfo {
    entropy_bits: libc::c_int,
    length: libc::c_int,
    bytes: [u8; 32],
}

pub fn boots_to_standby() -> bool {
    fs::read_to_string("/proc/cmdline").is_ok_and(|line| line.split_whitespace().any(|word| word == STANDBY_FLAG))
}

pub fn set_clock(clock: Clock) -> Result<(), OsError> {
    let time = Timespec {
        tv_sec: (clock.unix_nanos / NANOS_PER_SECOND).cast_signed(),
        tv_nsec: (clock.unix_nanos % NANOS_PER_SECOND).cast_signed(),
    };
    clock_settime(ClockId::Realtime, time).context("set the clock")
}

/// Moves the clock forward in one kernel call. Reading the clock and then setting it would lose the time in between, at
/// every capture.
pub fn advance_clock(lag: Lag) -> Result<(), OsError> {
    // SAFETY: `timex` holds only integers.
    let mut step: libc::timex = unsafe { std::mem::zeroed() };
    step.modes = libc::ADJ_SETOFFSET | libc::ADJ_NANO;
    step.time.tv_sec = (lag.nanos / NANOS_PER_SECOND).cast_signed();
    step.time.tv_usec = (lag.nanos % NANOS_PER_SECOND).cast_signed();
    // SAFETY: the call reads and writes one `timex`.
    match unsafe { libc::adjtimex(&raw mut step) } {
        -1 => Err(io::Error::last_os_error()).context("move the clock forward"),
        _ => Ok(()),
    }
}

/// Without the forced reseed, every restore of a snapshot would draw the same numbers for up to a minute.
pub fn reseed(entropy: [u8; 32]) -> Result<(), OsError> {
    let device = File::open("/dev/urandom").context("open /dev/urandom")?;
    let info = RandPoolInfo { entropy_bits: 256, length: 32, bytes: entropy };
    // SAFETY: the request only reads a `rand_pool_info` followed by `length` bytes, which is the layout of `info`.
    if unsafe { libc::ioctl(device.as_raw_fd(), RNDADDENTROPY, &raw const info) } != 0 {
        return Err(io::Error::last_os_error()).context("add entropy to the random pool");
    }
    // SAFETY: the request takes no argument.
    if unsafe { libc::ioctl(device.as_raw_fd(), RNDRESEEDCRNG, 0) } != 0 {
        return Err(io::Error::last_os_error()).context("reseed the random generator");
    }
    Ok(())
}

/// Returns a random id. It is drawn from the kernel each time, since a generator in this process would be the same in
/// every restore.
pub fn random_id() -> Result<String, OsError> {
    let mut bytes = [0; 16];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::INSECURE).context("draw a random id")?;
    Ok(hex::encode(bytes))
}

pub fn set_hostname(name: &str) -> Result<(), OsError> {
    rustix::system::sethostname(name.as_bytes()).context(format_args!("set the host name to {name:?}"))
}

/// Runs one of the initramfs's programs to its end. A failure carries what the program printed.
pub fn run_tool(program: &str, arguments: &[&str]) -> Result<(), OsError> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    output
        .and_then(|output| match output.status.success() {
            true => Ok(()),
            false => {
                let said = String::from_utf8_lossy(&output.stderr);
                Err(io::Error::other(format!("{}: {}", output.status, said.trim())))
            }
        })
        .context(format_args!("run `{program} {}`", arguments.join(" ")))
}

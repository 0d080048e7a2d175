//! Commands to `/dev/ublk-control`.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use io_uring::{IoUring, cqueue, opcode, squeue, types};
use libublk_rs_sys as sys;
use rustix::io::Errno;

const QUEUE_DEPTH: u16 = 64;
const MAX_TRANSFER: u32 = 1 << 20;
const ZERO_COPY: u64 = sys::UBLK_F_AUTO_BUF_REG as u64;
/// Some kernels have crashed in a command and never answered it.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);
const ANY_NUMBER: u32 = u32::MAX;
/// The largest power of two whose length in bytes still fits a request.
const MAX_DISCARD_SECTORS: u32 = 1 << 21;

/// Runs one command. The kernel may read and write `payload`, which must be the structure that `operation` takes.
fn command<T: Copy>(operation: u32, number: u32, data: u64, payload: T) -> io::Result<T> {
    let control = File::options().read(true).write(true).open(aenv_host::UBLK_CONTROL)?;
    let mut ring: IoUring<squeue::Entry128, cqueue::Entry> = IoUring::builder().build(1)?;
    // The payload is freed only once the kernel has answered.
    let mut payload = ManuallyDrop::new(Box::new(payload));
    let header = sys::ublksrv_ctrl_cmd {
        dev_id: number,
        queue_id: u16::MAX,
        len: size_of::<T>() as u16,
        addr: if size_of::<T>() == 0 { 0 } else { &raw mut **payload as u64 },
        data: [data],
        ..Default::default()
    };
    let mut bytes = [0; 80];
    // SAFETY: the header is plain integers with no padding between them.
    bytes[..32].copy_from_slice(&unsafe { std::mem::transmute::<sys::ublksrv_ctrl_cmd, [u8; 32]>(header) });
    let entry = opcode::UringCmd80::new(types::Fd(control.as_raw_fd()), operation).cmd(bytes).build();
    // SAFETY: the only memory that the entry names is the payload, which is leaked unless the answer is seen.
    unsafe { ring.submission().push(&entry) }.map_err(io::Error::other)?;

    let started = Instant::now();
    let timeout = ANSWER_LIMIT.into();
    let result = loop {
        match ring.submitter().submit_with_args(1, &types::SubmitArgs::new().timespec(&timeout)) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        match ring.completion().next() {
            Some(answer) => break answer.result(),
            None if started.elapsed() >= ANSWER_LIMIT => return Err(io::ErrorKind::TimedOut.into()),
            None => {}
        }
    };
    let payload = *ManuallyDrop::into_inner(payload);
    if result < 0 { Err(io::Error::from_raw_os_error(-result)) } else { Ok(payload) }
}

pub fn has_zero_copy() -> bool {
    command(sys::UBLK_U_CMD_GET_FEATURES, ANY_NUMBER, 0, 0_u64).is_ok_and(|features| features & ZERO_COPY != 0)
}

/// The properties that are fixed when a device is added, perhaps by an earlier daemon.
#[derive(Clone, Copy)]
pub struct Layout {
    pub number: u32,
    pub depth: u16,
    pub zero_copy: bool,
}

impl From<sys::ublksrv_ctrl_dev_info> for Layout {
    fn from(info: sys::ublksrv_ctrl_dev_info) -> Self {
        let zero_copy = info.flags & ZERO_COPY != 0;
        Self { number: info.dev_id, depth: info.queue_depth, zero_copy }
    }
}

pub fn add(zero_copy: bool) -> io::Result<Layout> {
    let flags = sys::UBLK_F_USER_RECOVERY | sys::UBLK_F_USER_RECOVERY_REISSUE | sys::UBLK_F_USER_COPY;
    let wanted = sys::ublksrv_ctrl_dev_info {
        nr_hw_queues: 1,
        queue_depth: QUEUE_DEPTH,
        max_io_buf_bytes: MAX_TRANSFER,
        dev_id: ANY_NUMBER,
        // A kernel clears the flags that it does not know. `Ring::open` prevents partition scans on such a kernel.
        flags: u64::from(flags | sys::UBLK_F_NO_AUTO_PART_SCAN) | if zero_copy { ZERO_COPY } else { 0 },
        ..Default::default()
    };
    command(sys::UBLK_U_CMD_ADD_DEV, ANY_NUMBER, 0, wanted).map(Layout::from)
}

pub fn layout(number: u32) -> io::Result<Layout> {
    command(sys::UBLK_U_CMD_GET_DEV_INFO, number, 0, sys::ublksrv_ctrl_dev_info::default()).map(Layout::from)
}

pub fn set_parameters(number: u32, bytes: u64, read_only: bool) -> io::Result<()> {
    let parameters = sys::ublk_params {
        len: size_of::<sys::ublk_params>() as u32,
        types: sys::UBLK_PARAM_TYPE_BASIC | sys::UBLK_PARAM_TYPE_DISCARD,
        basic: sys::ublk_param_basic {
            attrs: sys::UBLK_ATTR_VOLATILE_CACHE | if read_only { sys::UBLK_ATTR_READ_ONLY } else { 0 },
            logical_bs_shift: 9,
            physical_bs_shift: 12,
            io_opt_shift: 12,
            io_min_shift: 12,
            max_sectors: MAX_TRANSFER >> 9,
            dev_sectors: bytes >> 9,
            ..Default::default()
        },
        discard: sys::ublk_param_discard {
            discard_granularity: 4096,
            max_discard_sectors: MAX_DISCARD_SECTORS,
            max_write_zeroes_sectors: MAX_DISCARD_SECTORS,
            max_discard_segments: 1,
            ..Default::default()
        },
        ..Default::default()
    };
    command(sys::UBLK_U_CMD_SET_PARAMS, number, 0, parameters).map(drop)
}

pub fn start(number: u32) -> io::Result<()> {
    command(sys::UBLK_U_CMD_START_DEV, number, std::process::id().into(), ())
}

/// The kernel is busy until it has noticed that the previous daemon has gone.
pub fn start_recovery(number: u32) -> io::Result<()> {
    let started = Instant::now();
    loop {
        match command(sys::UBLK_U_CMD_START_USER_RECOVERY, number, 0, ()) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy && started.elapsed() < ANSWER_LIMIT => {
                std::thread::sleep(Duration::from_millis(20));
            }
            outcome => return outcome,
        }
    }
}

pub fn end_recovery(number: u32) -> io::Result<()> {
    command(sys::UBLK_U_CMD_END_USER_RECOVERY, number, std::process::id().into(), ())
}

pub fn stop(number: u32) -> io::Result<()> {
    unless_gone(command(sys::UBLK_U_CMD_STOP_DEV, number, 0, ()))
}

pub fn delete(number: u32) -> io::Result<()> {
    unless_gone(command(sys::UBLK_U_CMD_DEL_DEV, number, 0, ()))
}

fn unless_gone(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if Errno::from_io_error(&error) == Some(Errno::NODEV) { Ok(()) } else { Err(error) })
}

//! ONC RPC (RFC 5531), and the mount protocol.

use super::calls::Call;
use super::xdr::{Malformed, Parsed, Reader, Writer};
use super::{Connection, LAST_FRAGMENT};
use crate::inode::{Caller, ROOT};

pub const NFS: u32 = 100_003;
pub const MOUNT: u32 = 100_005;
const VERSION: u32 = 3;
const RPC_VERSION: u32 = 2;

const CALL: u32 = 0;
const REPLY: u32 = 1;
const ACCEPTED: u32 = 0;
const DENIED: u32 = 1;
const RPC_MISMATCH: u32 = 0;
const AUTH_ERROR: u32 = 1;
const BAD_CREDENTIALS: u32 = 1;
const AUTH_NONE: u32 = 0;
const AUTH_UNIX: u32 = 1;
const MAX_GROUPS: u32 = 16;
const NOBODY: u32 = 65_534;

const SUCCESS: u32 = 0;
const NO_PROGRAM: u32 = 1;
const OTHER_VERSION: u32 = 2;
const NO_PROCEDURE: u32 = 3;
pub const GARBAGE_ARGUMENTS: u32 = 4;

const NULL: u32 = 0;
const MNT: u32 = 1;
const DUMP: u32 = 2;
const UMNT: u32 = 3;
const UMNTALL: u32 = 4;
const EXPORT: u32 = 5;
const MNT_DENIED: u32 = 13;

impl Connection {
    /// Returns the reply with its record mark, or `None` if the record is not a call.
    pub(super) fn answer(&self, record: &[u8]) -> Option<Vec<u8>> {
        let mut out = Writer::default();
        self.dispatch(&mut Reader(record), out.u32(0)).ok()?;
        let mark = LAST_FRAGMENT | (out.0.len() as u32 - 4);
        out.0[..4].copy_from_slice(&mark.to_be_bytes());
        Some(out.0)
    }

    fn dispatch(&self, input: &mut Reader, out: &mut Writer) -> Parsed<()> {
        let number = input.u32()?;
        out.words(&[number, REPLY]);
        if input.u32()? != CALL {
            return Err(Malformed);
        }
        if input.u32()? != RPC_VERSION {
            out.words(&[DENIED, RPC_MISMATCH, RPC_VERSION, RPC_VERSION]);
            return Ok(());
        }
        let (program, version, procedure) = (input.u32()?, input.u32()?, input.u32()?);
        let caller = read_caller(input.u32()?, &mut Reader(input.bytes()?));
        let _verifier = (input.u32()?, input.bytes()?);
        let Ok(caller) = caller else {
            out.words(&[DENIED, AUTH_ERROR, BAD_CREDENTIALS]);
            return Ok(());
        };
        out.words(&[ACCEPTED, AUTH_NONE, 0]);
        let arguments = input.0;
        match (program, procedure) {
            (NFS | MOUNT, _) if version != VERSION => out.words(&[OTHER_VERSION, VERSION, VERSION]),
            (NFS | MOUNT, NULL) | (MOUNT, UMNT | UMNTALL) => out.u32(SUCCESS),
            (NFS, _) => match Call::read(procedure, input) {
                Ok(Some(call)) => self.perform(&caller, &call, (number, arguments), out.u32(SUCCESS)),
                Ok(None) => out.u32(NO_PROCEDURE),
                Err(Malformed) => out.u32(GARBAGE_ARGUMENTS),
            },
            (MOUNT, MNT) => {
                match input.bytes().map(|path| self.guest.volume(path.strip_prefix(b"/").unwrap_or_default())) {
                    Ok(Ok(volume)) => out.words(&[SUCCESS, 0]).handle(&volume, ROOT).words(&[1, AUTH_UNIX]),
                    Ok(Err(_)) => out.words(&[SUCCESS, MNT_DENIED]),
                    Err(Malformed) => out.u32(GARBAGE_ARGUMENTS),
                }
            }
            (MOUNT, DUMP) => out.u32(SUCCESS).bool(false),
            (MOUNT, EXPORT) => {
                out.u32(SUCCESS);
                for grant in &self.guest.grants {
                    out.bool(true).bytes(format!("/{}", grant.volume).as_bytes()).bool(false);
                }
                out.bool(false)
            }
            (MOUNT, _) => out.u32(NO_PROCEDURE),
            _ => out.u32(NO_PROGRAM),
        };
        Ok(())
    }
}

fn read_caller(flavor: u32, body: &mut Reader) -> Parsed<Caller> {
    match flavor {
        AUTH_NONE => Ok(Caller { uid: NOBODY, gid: NOBODY, groups: Vec::new() }),
        AUTH_UNIX => {
            let (_stamp, _machine) = (body.u32()?, body.bytes()?);
            let (uid, gid, count) = (body.u32()?, body.u32()?, body.u32()?);
            if count > MAX_GROUPS {
                return Err(Malformed);
            }
            Ok(Caller { uid, gid, groups: (0..count).map(|_| body.u32()).collect::<Parsed<_>>()? })
        }
        _ => Err(Malformed),
    }
}

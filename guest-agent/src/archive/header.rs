//! The fields of a tar header, and the PAX records that override them.

use std::io;
use std::ops::Range;

use rustix::fs::{FileType, Timespec, Timestamps};

use super::{Entry, Kind, invalid, os_string};

pub const BLOCK_BYTES: usize = 512;

const NAME: Range<usize> = 0..100;
const MODE: Range<usize> = 100..108;
const UID: Range<usize> = 108..116;
const GID: Range<usize> = 116..124;
const SIZE: Range<usize> = 124..136;
const MTIME: Range<usize> = 136..148;
const CHECKSUM: Range<usize> = 148..156;
const TYPE: usize = 156;
const LINK: Range<usize> = 157..257;
const MAGIC: Range<usize> = 257..263;
const MAJOR: Range<usize> = 329..337;
const MINOR: Range<usize> = 337..345;
const PREFIX: Range<usize> = 345..500;

pub struct Header(pub [u8; BLOCK_BYTES]);

impl Header {
    pub fn check(&self) -> io::Result<()> {
        let total = |value: fn(u8) -> i32| {
            let sum = |bytes: &[u8]| bytes.iter().fold(0, |sum: i32, byte| sum.wrapping_add(value(*byte)));
            i64::from(sum(&self.0) - sum(&self.0[CHECKSUM]) + sum(b"        "))
        };
        match number::<i64>(&self.0[CHECKSUM]) {
            // Some writers sum signed bytes.
            Ok(stated) if stated == total(i32::from) || stated == total(|byte| byte.cast_signed().into()) => Ok(()),
            _ => Err(invalid("a header's checksum is wrong, so this is no tar archive, or a damaged one")),
        }
    }

    pub fn type_flag(&self) -> u8 {
        self.0[TYPE]
    }

    pub fn size(&self, records: &Records) -> io::Result<u64> {
        records.get("size").map_or_else(|| number(&self.0[SIZE]), decimal)
    }

    pub fn entry(&self, records: &Records) -> io::Result<Entry> {
        let name = match (records.get("GNU.sparse.name").or(records.get("path")), text(&self.0[PREFIX])) {
            (Some(name), _) => name.to_owned(),
            (None, prefix) if !prefix.is_empty() && &self.0[MAGIC] == b"ustar\0" => {
                [prefix, b"/", text(&self.0[NAME])].concat()
            }
            _ => text(&self.0[NAME]).to_owned(),
        };
        let link = || os_string(records.get("linkpath").unwrap_or(text(&self.0[LINK])));
        let device = || io::Result::Ok(rustix::fs::makedev(number(&self.0[MAJOR])?, number(&self.0[MINOR])?));
        let kind = match self.type_flag() {
            // Old archives mark a folder with a trailing slash only.
            0 | b'0' if name.ends_with(b"/") => Kind::Folder,
            0 | b'0' | b'7' | b'S' => Kind::File,
            b'1' => Kind::HardLink(link()),
            b'2' => Kind::Symlink(link()),
            b'3' => Kind::Node(FileType::CharacterDevice, device()?),
            b'4' => Kind::Node(FileType::BlockDevice, device()?),
            b'5' => Kind::Folder,
            b'6' => Kind::Node(FileType::Fifo, 0),
            other => {
                let (name, flag) = (String::from_utf8_lossy(&name), other.escape_ascii());
                return Err(invalid(format!("{name} is an entry of type '{flag}', which is not supported")));
            }
        };
        let id = |key, field: Range<usize>| records.get(key).map_or_else(|| number(&self.0[field]), decimal);
        let last_modification = match records.get("mtime") {
            Some(stated) => time(stated)?,
            None => Timespec { tv_sec: number(&self.0[MTIME])?, tv_nsec: 0 },
        };
        let last_access = records.get("atime").map_or(Ok(last_modification), time)?;
        let xattrs = records.0.iter().filter(|(_, value)| !value.is_empty());
        Ok(Entry {
            name: os_string(&name),
            kind,
            uid: id("uid", UID)?,
            gid: id("gid", GID)?,
            mode: number::<u32>(&self.0[MODE])? & 0o7777,
            times: Timestamps { last_access, last_modification },
            xattrs: xattrs
                .filter_map(|(key, value)| Some((os_string(key.strip_prefix(b"SCHILY.xattr.")?), value.clone())))
                .collect(),
        })
    }
}

/// Keys and values, in the archive's order.
#[derive(Default)]
pub struct Records(pub Vec<(Vec<u8>, Vec<u8>)>);

impl Records {
    /// A record is `<length> <key>=<value>\n`. Only the length delimits it, since a value may hold any byte.
    pub fn add(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        let malformed = || invalid("a PAX record is malformed");
        while !bytes.is_empty() {
            let space = bytes.iter().position(|byte| *byte == b' ').ok_or_else(malformed)?;
            let (record, rest) = bytes.split_at_checked(decimal(&bytes[..space])?).ok_or_else(malformed)?;
            let pair = record.get(space + 1..).and_then(|pair| pair.strip_suffix(b"\n")).ok_or_else(malformed)?;
            let equals = pair.iter().position(|byte| *byte == b'=').ok_or_else(malformed)?;
            self.0.push((pair[..equals].to_owned(), pair[equals + 1..].to_owned()));
            bytes = rest;
        }
        Ok(())
    }

    pub fn get(&self, key: &str) -> Option<&[u8]> {
        let (_, value) = self.0.iter().rfind(|(known, _)| known == key.as_bytes())?;
        (!value.is_empty()).then_some(value)
    }
}

pub fn text(field: &[u8]) -> &[u8] {
    field.split(|byte| *byte == 0).next().unwrap_or_default()
}

/// Parses a numeric field. It is octal, where blank means zero, or two's complement if its first bit is set.
pub fn number<T: TryFrom<i128>>(field: &[u8]) -> io::Result<T> {
    let value = match field {
        [first @ 0x80..=0xff, rest @ ..] => Some(
            rest.iter().fold(i128::from((first << 1).cast_signed() >> 1), |high, low| high << 8 | i128::from(*low)),
        ),
        _ => (field.iter().filter(|byte| !matches!(byte, 0 | b' ')))
            .try_fold(0, |high, digit| Some(high << 3 | i128::from(char::from(*digit).to_digit(8)?))),
    };
    value.and_then(|value| T::try_from(value).ok()).ok_or_else(|| bad_number(field))
}

pub fn decimal<T: std::str::FromStr>(digits: &[u8]) -> io::Result<T> {
    str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok()).ok_or_else(|| bad_number(digits))
}

fn time(stated: &[u8]) -> io::Result<Timespec> {
    let mut parts = stated.splitn(2, |byte| *byte == b'.');
    let seconds: i64 = decimal(parts.next().unwrap_or_default())?;
    let digits: Vec<u8> = parts.next().unwrap_or_default().iter().chain(&[b'0'; 9]).take(9).copied().collect();
    Ok(match i64::from(decimal::<u32>(&digits)?) {
        nanos @ 1.. if stated.starts_with(b"-") => {
            Timespec { tv_sec: seconds.saturating_sub(1), tv_nsec: 1_000_000_000 - nanos }
        }
        nanos => Timespec { tv_sec: seconds, tv_nsec: nanos },
    })
}

fn bad_number(field: &[u8]) -> io::Error {
    invalid(format!("a header holds \"{}\", which is no number or is out of range", field.escape_ascii()))
}

//! Where a sparse file's stored bytes belong, in GNU tar's four notations.

use std::io::{self, BufRead, Read};

use super::header::{BLOCK_BYTES, Header, Records, decimal, number};
use super::invalid;

const MAX_EXTENTS: usize = 1 << 20;
const MAX_LINE_BYTES: u64 = 21;

pub struct Map {
    pub size: u64,
    /// Offsets and lengths.
    pub extents: Vec<(u64, u64)>,
}

impl Map {
    /// Reads the part of the map that follows the header. In formats that count the map as file content, it subtracts
    /// the map's size from `stored`.
    pub fn read(
        header: &Header,
        records: &Records,
        input: &mut impl BufRead,
        stored: &mut u64,
    ) -> io::Result<Option<Self>> {
        let (size, numbers) = if header.type_flag() == b'S' {
            (number(&header.0[483..495])?, in_headers(header, input)?)
        } else if let Some(size) = records.get("GNU.sparse.realsize").or(records.get("GNU.sparse.size")) {
            let numbers = match records.get("GNU.sparse.major") {
                Some(b"1") => in_content(input, stored)?,
                None | Some(b"0") => in_records(records)?,
                Some(_) => return Err(invalid("a sparse file is in a format later than 1.0")),
            };
            (decimal(size)?, numbers)
        } else {
            return Ok(None);
        };

        let extents: Vec<(u64, u64)> = numbers.as_chunks().0.iter().map(|&[offset, length]| (offset, length)).collect();
        let total = extents.iter().try_fold(0_u64, |total, &(offset, length)| {
            offset.checked_add(length).filter(|end| *end <= size).and(total.checked_add(length))
        });
        if total == Some(*stored) { Ok(Some(Self { size, extents })) } else { Err(malformed()) }
    }
}

fn in_headers(header: &Header, input: &mut impl Read) -> io::Result<Vec<u64>> {
    let mut numbers = Vec::new();
    let (mut block, mut fields) = (header.0, 386..482);
    while numbers.len() <= 2 * MAX_EXTENTS {
        for pair in block[fields.clone()].chunks(24).take_while(|pair| pair[0] != 0) {
            numbers.extend([number::<u64>(&pair[..12])?, number(&pair[12..])?]);
        }
        if block[fields.end] == 0 {
            return Ok(numbers);
        }
        input.read_exact(&mut block)?;
        fields = 0..504;
    }
    Err(malformed())
}

fn in_records(records: &Records) -> io::Result<Vec<u64>> {
    if let Some(map) = records.get("GNU.sparse.map") {
        return map.split(|byte| *byte == b',').map(decimal).collect();
    }
    let listed = records.0.iter().filter(|(key, _)| key == b"GNU.sparse.offset" || key == b"GNU.sparse.numbytes");
    listed.map(|(_, value)| decimal(value)).collect()
}

fn in_content(input: &mut impl BufRead, stored: &mut u64) -> io::Result<Vec<u64>> {
    let mut used = 0;
    let mut next = || {
        let mut line = Vec::new();
        used += input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        match line.strip_suffix(b"\n") {
            Some(digits) => decimal::<u64>(digits),
            None if (line.len() as u64) < MAX_LINE_BYTES => Err(io::ErrorKind::UnexpectedEof.into()),
            None => Err(malformed()),
        }
    };
    let count = next()?;
    if count > MAX_EXTENTS as u64 {
        return Err(malformed());
    }
    let numbers = (0..2 * count).map(|_| next()).collect::<io::Result<_>>()?;
    let padded = used.next_multiple_of(BLOCK_BYTES);
    input.read_exact(&mut [0; BLOCK_BYTES][..padded - used])?;
    *stored = stored.checked_sub(padded as u64).ok_or_else(malformed)?;
    Ok(numbers)
}

fn malformed() -> io::Error {
    invalid(format!("a sparse file's map is malformed, or has more than {MAX_EXTENTS} extents"))
}

//! Little-endian fields at fixed places in a buffer whose length the caller has checked.

pub(crate) fn array_at<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().expect("the field lies inside its structure")
}

pub(crate) fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(array_at(bytes, at))
}

pub(crate) fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(array_at(bytes, at))
}

pub(crate) fn put(bytes: &mut [u8], at: usize, field: impl AsRef<[u8]>) {
    let field = field.as_ref();
    bytes[at..at + field.len()].copy_from_slice(field);
}

/// Fills the last four bytes with the CRC-32C of the others.
pub(crate) fn put_checksum(bytes: &mut [u8]) {
    let at = bytes.len() - 4;
    let crc = crate::crc::checksum(&bytes[..at]);
    put(bytes, at, crc.to_le_bytes());
}

/// Whether the bytes are as [`put_checksum`] left them.
pub(crate) fn checksum_holds(bytes: &[u8]) -> bool {
    bytes.split_last_chunk().is_some_and(|(body, crc)| crate::crc::checksum(body) == u32::from_le_bytes(*crc))
}

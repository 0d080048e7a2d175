//! CRC-32C, by whichever of two libraries is faster on this CPU.

use crc_fast::{CrcAlgorithm, Digest};

pub(crate) fn checksum(bytes: &[u8]) -> u32 {
    append(0, bytes)
}

/// Continues the checksum `before` over more bytes.
pub(crate) fn append(before: u32, bytes: &[u8]) -> u32 {
    if has_wide_multiplication() { append_with_vectors(before, bytes) } else { crc32c::crc32c_append(before, bytes) }
}

fn append_with_vectors(before: u32, bytes: &[u8]) -> u32 {
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, (!before).into());
    digest.update(bytes);
    digest.finalize() as u32
}

/// `crc-fast` multiplies 64 bytes at once where it can. With narrower vectors, it takes a quarter longer for 4 KiB than
/// the CPU's own CRC instruction, which `crc32c` uses.
fn has_wide_multiplication() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512vl") && is_x86_feature_detected!("vpclmulqdq");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_libraries_give_the_same_checksums() {
        assert_eq!(checksum(b"123456789"), 0xE306_9283);
        let bytes = Vec::from_iter((0..9000_u32).map(|number| ((number * number) >> 3) as u8));
        for (before, range) in [(0, 0..0), (7, 1..29), (0, 0..4096), (u32::MAX, 3..2050), (0x1234_5678, 5..9000)] {
            let part = &bytes[range];
            assert_eq!(append_with_vectors(before, part), crc32c::crc32c_append(before, part));
        }
    }
}

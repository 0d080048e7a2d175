//! The random ids of sandboxes, VMs and snapshots.

use rand::seq::IndexedRandom;

const ID_LENGTH: usize = 20;

/// The id alone opens a sandbox's ports, so it has 103 bits.
pub fn random_id() -> String {
    let alphabet = b"abcdefghijklmnopqrstuvwxyz0123456789";
    (0..ID_LENGTH).filter_map(|_| alphabet.choose(&mut rand::rng())).copied().map(char::from).collect()
}

pub fn is_random_id(text: &str) -> bool {
    text.len() == ID_LENGTH && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
}

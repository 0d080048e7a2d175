//! The text that says which hosts can restore a snapshot's memory.
//!
//! A fingerprint is `MODEL+FEATURES`. The model is a hash of the VMM, its devices and the CPU's model, which must be
//! equal. The features are a set of bits in hex digits, and a host must have all those that the snapshot has.
//!
//! The first release stored a single hash that also covered the host's flags. Only the daemon can judge one of those.

const SEPARATOR: char = '+';

pub fn new(model: &str, features: &[u32]) -> String {
    features.iter().fold(format!("{model}{SEPARATOR}"), |text, bits| format!("{text}{bits:08x}"))
}

/// Whether a host with the fingerprint `host` can restore memory that was saved with `saved`. Returns `None` if that
/// cannot be told from the two.
pub fn can_restore(host: &str, saved: &str) -> Option<bool> {
    let ((model, offered), (saved_model, needed)) = (host.split_once(SEPARATOR)?, saved.split_once(SEPARATOR)?);
    let offered = offered.chars().chain(std::iter::repeat('0')).map(|digit| digit.to_digit(16));
    let has_all = |(needed, offered): (char, Option<u32>)| {
        needed.to_digit(16).zip(offered).is_some_and(|(needed, offered)| needed & !offered == 0)
    };
    Some(model == saved_model && needed.chars().zip(offered).all(has_all))
}

#[test]
fn a_host_needs_the_same_model_and_at_least_the_same_features() {
    let saved = new("a", &[0b101, 1 << 31]);
    assert_eq!(saved, "a+0000000580000000");
    for (model, features, expected) in [
        ("a", &[0b101, 1 << 31][..], true),
        ("a", &[0b111, u32::MAX, 1], true),
        ("a", &[0b110, 1 << 31], false),
        ("a", &[0b101], false),
        ("b", &[0b101, 1 << 31], false),
    ] {
        assert_eq!(can_restore(&new(model, features), &saved), Some(expected), "{model} {features:?}");
    }
    assert_eq!((can_restore(&saved, "a+z"), can_restore(&saved, "e7c640a0")), (Some(false), None));
}

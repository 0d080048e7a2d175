//! Finds the team that an API key belongs to.

mod keys;

pub use self::keys::{HEADER, KeyError, Keys, OPERATOR_FILE, TEAMS_FILE};

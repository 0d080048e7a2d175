//! Finds the team that an API key belongs to.

mod keys;

pub use self::keys::{KeyError, Keys, OPERATOR_FILE, TEAMS_FILE};

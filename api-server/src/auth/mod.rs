//! Finds the team that an API key belongs to.

mod keys;

pub use aenv_api_types::API_KEY_HEADER as HEADER;

pub use self::keys::{KeyError, Keys, OPERATOR_FILE, TEAMS_FILE};

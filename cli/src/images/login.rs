//! The registry credentials that go to the node with a request.

use std::io::{self, IsTerminal};

use aenv_api_types::Registry;
use aenv_cli::error::{Error, Result};
use aenv_oci::{Credentials, Reference};

use super::arguments::Account;

/// This prefix marks an image in an argument that could also be a template or a path.
pub const IMAGE_SCHEME: &str = "docker://";

pub fn reference(image: &str) -> Result<Reference> {
    Ok(image.strip_prefix(IMAGE_SCHEME).unwrap_or(image).parse()?)
}

/// Returns the credentials that Docker's config file has for the image's registry.
pub fn saved(image: &str) -> Result<Option<Registry>> {
    let reference = reference(image)?;
    let Some(config) = aenv_oci::default_docker_config() else { return Ok(None) };
    let credentials = aenv_oci::docker_credentials(&config, reference.registry())?;
    Ok(credentials.map(|Credentials { username, password }| Registry::Login { username, password }))
}

pub fn choose(account: &Account, image: &str) -> Result<Option<Registry>> {
    let Some(username) = account.username.clone() else { return saved(image) };
    let typed = match io::stdin().is_terminal() {
        true => rpassword::prompt_password("Password: ")?,
        false => io::read_to_string(io::stdin())?,
    };
    match typed.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']) {
        "" => Err(Error::Usage("--password-stdin found no password on standard input")),
        password => Ok(Some(Registry::Login { username, password: password.to_owned() })),
    }
}

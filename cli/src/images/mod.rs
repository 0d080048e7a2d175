//! The commands about images, templates and the store.

pub mod arguments;
pub mod build;
mod follow;
mod login;
pub mod progress;
pub mod pull;
pub mod store;

use std::io::{self, Write};

use aenv_cli::api::{Api, NewSandbox, Pushed, Warmed};
use aenv_cli::error::Result;
use aenv_cli::table::bytes;

use self::arguments::{Account, Machine};

pub fn new_sandbox(Machine { template, image, sizes, drive: mut drives }: Machine) -> Result<NewSandbox> {
    let template = image.is_none().then_some(template);
    let named = image.as_deref().or_else(|| template.as_ref()?.strip_prefix(login::IMAGE_SCHEME));
    let image_registry = named.map(login::saved).transpose()?.flatten();
    for drive in &mut drives {
        drive.image_registry = login::saved(&drive.image)?;
    }
    Ok(NewSandbox { template, image, image_registry, shape: sizes.shape(), drives })
}

pub async fn push(api: &Api, source: &str, image: &str, account: &Account) -> Result<()> {
    let login = login::choose(account, image)?;
    let pushing = progress::spin(format!("Pushing {source} to {image}"), api.push(source, image, login));
    let Pushed { image, digest, layers, uploaded_bytes } = pushing.await?;
    eprintln!("Pushed {image}. Layers: {layers}. Uploaded: {}.", bytes(uploaded_bytes));
    Ok(writeln!(io::stdout(), "{digest}")?)
}

pub async fn warm(api: &Api, name: &str) -> Result<()> {
    let Warmed { bytes: all, fetched_bytes } = progress::spin(format!("Warming {name}"), api.warm(name)).await?;
    Ok(writeln!(io::stdout(), "{name}: fetched {} of {}", bytes(fetched_bytes), bytes(all))?)
}

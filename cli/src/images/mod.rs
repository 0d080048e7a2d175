//! The commands about images, templates and the store.

pub mod arguments;
pub mod build;
mod follow;
mod login;
pub mod progress;
pub mod pull;
pub mod store;

use std::io::{self, Write};

use aenv_cli::api::{Api, Drive, NewSandbox, Pushed, Warmed};
use aenv_cli::error::Result;
use aenv_cli::table::bytes;

use self::arguments::{Account, Machine, Sizes};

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

pub async fn warm(api: &Api, name: &str, sizes: Sizes, drives: &[Drive]) -> Result<()> {
    let machine = Machine { template: name.to_owned(), image: None, sizes, drive: drives.to_vec() };
    let parts = NewSandbox { template: None, ..new_sandbox(machine)? };
    let Warmed { bytes: all, fetched_bytes } =
        progress::spin(format!("Warming {name}"), api.warm(name, &parts)).await?;
    Ok(writeln!(io::stdout(), "{name}: fetched {} of {}", bytes(fetched_bytes), bytes(all))?)
}

//! The commands about images, templates and the store.

pub mod arguments;
pub mod build;
mod follow;
mod login;
pub mod progress;
pub mod pull;
pub mod store;
mod upload;

use std::io::{self, Write};

use aenv_api_types::{Drive, NewSandbox, PushOptions, Pushed, WarmOptions, Warmed};
use aenv_cli::api::Api;
use aenv_cli::error::Result;
use aenv_cli::table::bytes;

use self::arguments::{Account, SandboxSource, Sizes};

pub fn new_sandbox(source: SandboxSource) -> Result<NewSandbox> {
    let SandboxSource { template, image, no_entrypoint, sizes, drive: mut drives } = source;
    let template = image.is_none().then_some(template);
    let named = image.as_deref().or_else(|| template.as_ref()?.strip_prefix(login::IMAGE_SCHEME));
    let image_registry = named.map(login::saved).transpose()?.flatten();
    for drive in &mut drives {
        drive.image_registry = login::saved(&drive.image)?;
    }
    Ok(NewSandbox {
        template_id: template,
        image,
        image_registry,
        entrypoint: no_entrypoint.then_some(false),
        cpu_count: sizes.cpus,
        memory_mb: sizes.memory,
        disk_size_mb: sizes.disk,
        drives: (!drives.is_empty()).then_some(drives),
        ..NewSandbox::default()
    })
}

pub async fn push(api: &Api, source: &str, image: &str, account: &Account) -> Result<()> {
    let options = PushOptions { image: image.to_owned(), image_registry: login::choose(account, image)? };
    let pushing = progress::spin(format!("Pushing {source} to {image}"), api.push(source, options));
    let Pushed { image, digest, layers, uploaded_bytes } = pushing.await?;
    eprintln!("Pushed {image}. Layers: {layers}. Uploaded: {}.", bytes(uploaded_bytes));
    Ok(writeln!(io::stdout(), "{digest}")?)
}

pub async fn warm(api: &Api, name: &str, no_entrypoint: bool, sizes: Sizes, drives: &[Drive]) -> Result<()> {
    let source = SandboxSource { template: name.to_owned(), image: None, no_entrypoint, sizes, drive: drives.to_vec() };
    let NewSandbox { image_registry, entrypoint, cpu_count, memory_mb, disk_size_mb, drives, .. } =
        new_sandbox(source)?;
    let options = WarmOptions { image_registry, entrypoint, cpu_count, memory_mb, disk_size_mb, drives };
    let Warmed { bytes: all, fetched_bytes } =
        progress::spin(format!("Warming {name}"), api.warm(name, options)).await?;
    Ok(writeln!(io::stdout(), "{name}: fetched {} of {}", bytes(fetched_bytes), bytes(all))?)
}

//! `aenv pull` runs a build that has no steps.

use std::path::Path;

use aenv_cli::api::Api;
use aenv_cli::error::{Error, Result};
use aenv_dockerfile::context::Context;

use super::arguments::Pull;
use super::follow::Job;
use super::login;
use super::upload::Upload;

const ARCHIVE_ENDINGS: [&str; 5] = [".tar.gz", ".tar.zst", ".tar", ".tgz", ".oci"];

pub async fn run(api: &Api, Pull { source, name, image, settings }: Pull) -> Result<()> {
    let mut job = Job::default();
    if is_local(&source) {
        let path = Path::new(&source).canonicalize();
        let path = path.map_err(|error| Error::Local { action: "read", path: source.clone().into(), source: error })?;
        let upload = match path.is_dir() {
            true => layout(&path, image.as_deref())?,
            false if path.is_file() => Upload::Archive(path),
            false => return Err(Error::Usage("an archive must be a regular file, as it is read twice")),
        };
        job.name = name.unwrap_or_else(|| image.as_deref().map_or_else(|| name_of_file(&source), name_of_image));
        job.recipe.from_archive = Some(job.attach("archive", upload)?);
        job.recipe.from_image = image;
    } else if image.is_some() {
        return Err(Error::Usage("--image picks from an archive or a folder, but there is none at that path"));
    } else {
        let image = source.strip_prefix(login::IMAGE_SCHEME).unwrap_or(&source);
        login::reference(image)?;
        job.name = name.unwrap_or_else(|| name_of_image(image));
        job.recipe.from_image_registry = login::choose(&settings.account, image)?;
        job.recipe.from_image = Some(image.to_owned());
    }
    job.run(api, settings).await
}

/// Returns whether `source` is a local path. A mistyped path must not be looked up in a registry, and an ordinary
/// folder that happens to have an image's name must not hide that image.
fn is_local(source: &str) -> bool {
    let path = Path::new(source);
    let named_like_an_archive = !source.contains(':') && ARCHIVE_ENDINGS.iter().any(|end| source.ends_with(end));
    source.starts_with(['/', '.']) || named_like_an_archive || path.is_file() || path.join("oci-layout").exists()
}

fn layout(folder: &Path, image: Option<&str>) -> Result<Upload> {
    // Opening the image rejects a folder that is not an OCI layout before the client uploads all of it.
    aenv_oci::Image::open(folder, image)?;
    Ok(Upload::Files(Context::whole(folder)?.contents()?))
}

fn name_of_image(image: &str) -> String {
    let named = image.split('@').next().and_then(|named| named.rsplit('/').next()).unwrap_or(image);
    named.strip_suffix(":latest").unwrap_or(named).to_owned()
}

fn name_of_file(path: &str) -> String {
    let path = std::path::absolute(path).unwrap_or_default();
    let name = path.file_name().unwrap_or("image".as_ref()).to_string_lossy();
    let name = ARCHIVE_ENDINGS.iter().fold(&*name, |name, end| name.strip_suffix(end).unwrap_or(name));
    name.replace(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c), "-")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_names() {
        let images =
            ["ubuntu:22.04", "localhost:5000/team/app", "ghcr.io/a/b:latest", "a/b:1@sha256:00", "b@sha256:00"];
        assert_eq!(images.map(name_of_image), ["ubuntu:22.04", "app", "b", "b:1", "b"]);
        assert_eq!(["/x/my app.tar.gz", "./layout/", "a.oci.tar"].map(name_of_file), ["my-app", "layout", "a"]);
    }

    #[test]
    fn paths_are_told_from_images() {
        assert!(["./missing", "/missing", "missing.tar", "Cargo.toml"].into_iter().all(is_local));
        assert!(!["src", "ubuntu", "team/app:v1.tar", "docker://Cargo.toml"].into_iter().any(is_local));
    }
}

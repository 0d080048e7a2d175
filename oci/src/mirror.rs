//! Mirrors, which are registries that serve the images of another registry.

use std::str::FromStr;

use crate::Reference;
use crate::error::{Error, Result, printable};
use crate::reference::{canonical_registry, is_component};

/// A mirror, written `REGISTRY=HOST[:PORT][/PREFIX]`. The prefix goes before each repository's name.
#[derive(Debug, Clone)]
pub struct Mirror {
    of: String,
    registry: String,
    prefix: String,
}

impl Mirror {
    /// The image's name at this mirror, if this is a mirror of the image's registry.
    pub fn name_of(&self, reference: &Reference) -> Option<Reference> {
        (reference.registry() == self.of).then(|| reference.moved(&self.registry, &self.prefix))
    }
}

impl FromStr for Mirror {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (of, place) = text.trim().split_once('=')?;
            let mut parts = place.trim_end_matches('/').split('/');
            let (of, registry) = (canonical_registry(of)?, canonical_registry(parts.next()?)?);
            let prefix = parts.map(|part| is_component(part).then(|| format!("{part}/"))).collect::<Option<_>>()?;
            Some(Self { of, registry, prefix })
        };
        parse().ok_or_else(|| Error::NotAMirror(printable(text)))
    }
}

//! Sets up the destination and the format of a service's log.

use std::io;

use tracing::level_filters::LevelFilter;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry, fmt};

use crate::Common;

pub type Observer = Box<dyn Layer<Registry> + Send + Sync>;

#[derive(clap::ValueEnum, Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// The journal under systemd, else text.
    Auto,
    Text,
    /// One object a line.
    Json,
    /// With each id as a field of its own.
    Journal,
}

/// Returns whether a span or event comes from aenv's own crates. Detailed logs of libraries may contain HTTP headers,
/// and therefore API keys.
fn is_ours(what: &Metadata) -> bool {
    ["aenv", "uvm_ublk_daemon"].iter().any(|name| what.target().starts_with(name))
}

/// Spans pass the filter at any level, because warnings also need the ids that spans carry.
fn passes(what: &Metadata, level: LevelFilter) -> bool {
    if what.is_span() {
        is_ours(what)
    } else {
        *what.level() <= level && (is_ours(what) || *what.level() <= Level::INFO)
    }
}

/// `observers` see the same spans and events as the log. Fails if the journal cannot be reached.
pub fn start(settings: &Common, mut observers: Vec<Observer>) -> io::Result<()> {
    let (plain, level) = (fmt::layer().with_writer(io::stderr).with_target(false), settings.log_level);
    observers.push(
        match (settings.log_format, std::env::var_os("INVOCATION_ID").zip(std::env::var_os("NOTIFY_SOCKET"))) {
            (Format::Journal, _) | (Format::Auto, Some(_)) => {
                tracing_journald::layer()?.with_field_prefix(None).boxed()
            }
            (Format::Json, _) => plain.json().flatten_event(true).with_current_span(false).boxed(),
            (Format::Auto | Format::Text, _) => plain.boxed(),
        },
    );
    tracing_subscriber::registry().with(observers).with(filter_fn(move |what| passes(what, level))).init();
    Ok(())
}

//! The targets of this crate's spans, by which an observer can time them.

/// Of a whole operation on a sandbox, which the span's name gives.
pub const OPERATION: &str = "aenv::operation";
/// Of a part of one. The stages of an operation do not overlap, unless it starts several VMs.
pub const STAGE: &str = "aenv::stage";

/// Awaits a future as a stage of that name.
macro_rules! stage {
    ($name:literal, $work:expr) => {
        tracing::Instrument::instrument($work, tracing::info_span!(target: $crate::model::spans::STAGE, $name)).await
    };
}
pub(crate) use stage;

//! The targets of this crate's spans, by which an observer can time them.

/// The target of a span that covers a whole operation on a sandbox. The span's name says which operation.
pub const OPERATION: &str = "aenv::operation";
/// The target of a span that covers one stage of an operation. Stages do not overlap, unless the operation starts
/// several VMs.
pub const STAGE: &str = "aenv::stage";

/// Awaits a future as a stage of that name.
macro_rules! stage {
    ($name:literal, $work:expr) => {
        tracing::Instrument::instrument($work, tracing::info_span!(target: $crate::model::spans::STAGE, $name)).await
    };
}
pub(crate) use stage;

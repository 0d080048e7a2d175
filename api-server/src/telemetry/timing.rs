//! Times the orchestrator's spans.

use std::time::Instant;

use aenv_orchestrator::spans::{OPERATION, STAGE};
use aenv_service::logs::Observer;
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::Context;
use tracing_subscriber::{Layer, Registry};

use super::{Meters, labels};

struct Began(Instant);

impl Meters {
    pub fn observer(&self) -> Observer {
        Box::new(self.clone())
    }
}

impl Layer<Registry> for Meters {
    fn on_new_span(&self, _: &Attributes, id: &Id, spans: Context<Registry>) {
        spans.span(id).inspect(|span| span.extensions_mut().insert(Began(Instant::now())));
    }

    fn on_close(&self, id: Id, spans: Context<Registry>) {
        let Some(span) = spans.span(&id) else { return };
        let Some(operation) = span.scope().find(|span| span.metadata().target() == OPERATION) else { return };
        let Some(seconds) = span.extensions().get::<Began>().map(|began| began.0.elapsed().as_secs_f64()) else {
            return;
        };
        let operation = ("operation", operation.name());
        match span.metadata().target() {
            OPERATION => self.operations.get_or_create(&labels([operation])).observe(seconds),
            STAGE => self.stages.get_or_create(&labels([operation, ("stage", span.name())])).observe(seconds),
            _ => {}
        }
    }
}

//! Sends spans to an OpenTelemetry collector. That happens on a thread of its own, and spans that pile up are dropped.

use std::collections::HashMap;

use aenv_service::logs::Observer;
use axum::http::HeaderMap;
use opentelemetry::KeyValue;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{ExporterBuildError, SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

const NAME: &str = env!("CARGO_PKG_NAME");
const PARENT: &str = "traceparent";

pub struct Traces(SdkTracerProvider);

impl Traces {
    pub fn to(collector: &str) -> Result<Self, ExporterBuildError> {
        let exporter = SpanExporter::builder().with_http().with_endpoint(format!("{collector}/v1/traces")).build()?;
        let version = KeyValue::new("service.version", env!("CARGO_PKG_VERSION"));
        let resource = Resource::builder().with_service_name(NAME).with_attribute(version).build();
        Ok(Self(SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build()))
    }

    pub fn observer(&self) -> Observer {
        Box::new(
            tracing_opentelemetry::layer().with_tracer(self.0.tracer(NAME)).with_location(false).with_threads(false),
        )
    }

    /// Sends the last ones, for at most five seconds.
    pub fn finish(&self) {
        if let Err(error) = self.0.shutdown() {
            tracing::warn!("the last traces were not sent: {error}");
        }
    }
}

/// Makes `span` a part of the trace that the caller names, if it does.
pub fn join(span: &Span, headers: &HeaderMap) {
    if let Some(parent) = headers.get(PARENT).and_then(|parent| parent.to_str().ok()) {
        let carrier = HashMap::from([(PARENT.to_owned(), parent.to_owned())]);
        // It fails when no traces are sent.
        let _ = span.set_parent(TraceContextPropagator::new().extract(&carrier));
    }
}

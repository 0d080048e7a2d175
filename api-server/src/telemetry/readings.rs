//! The metrics that are read from the node as it is now.

use aenv_orchestrator::{MemoryPressure, Node, Team};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::{Labels, labels};

struct Readings<'a>(&'a mut Registry);

impl Readings<'_> {
    fn gauge(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstGauge::new(value as i64));
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstCounter::new(value));
    }

    fn gauges(&mut self, name: &str, help: &str, label: &'static str, values: &[(&str, usize)]) {
        let family = Family::<Labels, Gauge>::default();
        for (case, value) in values {
            family.get_or_create(&labels([(label, case)])).set(*value as i64);
        }
        self.0.register(name, help, family);
    }

    fn counters(&mut self, name: &str, help: &str, label: &'static str, values: &[(&str, u64)]) {
        let family = Family::<Labels, Counter>::default();
        for (case, value) in values {
            family.get_or_create(&labels([(label, case)])).inc_by(*value);
        }
        self.0.register(name, help, family);
    }
}

/// While the daemon is away, what it knows is left out.
pub async fn add(registry: &mut Registry, node: &Node) {
    let all = Team::Operator;
    let (load, store) = tokio::join!(node.monitor.load(&all), node.monitor.store_status());
    let (pool, memory, mut readings) = (node.monitor.pool_status(), node.monitor.memory_status(), Readings(registry));
    readings.gauge("daemon_up", "Whether uvm-ublk-daemon answers", load.is_ok().into());
    readings.gauge("draining", "Whether the node refuses starts after a drain", node.admission.is_draining().into());
    readings.gauges(
        "pool_machines",
        "VMs that are prepared ahead of creates",
        "kind",
        &[("sandbox", pool.sandboxes), ("shell", pool.prepared_vms)],
    );
    let takes = [("sandbox", pool.sandboxes_taken), ("shell", pool.prepared_vms_taken), ("none", pool.misses)];
    readings.counters("pool_takes", "What creates and forks have found in the pools", "kind", &takes);
    readings.gauge("memory_promised_bytes", "The sizes of all running guests", memory.promised_mib << 20);
    readings.gauge("memory_available_bytes", "What the host has left", memory.available_mib << 20);
    let rooms = [("plenty", MemoryPressure::Low), ("short", MemoryPressure::High), ("out", MemoryPressure::Critical)];
    let rooms = rooms.map(|(name, room)| (name, usize::from(room == memory.pressure)));
    readings.gauges("memory_room", "Whether the host has so much room", "room", &rooms);
    readings.counter("reclaims", "Moves by which a guest gave its memory back", memory.reclaims);
    if let Ok(load) = load {
        let held = load.running.iter().filter(|sandbox| sandbox.is_held).count();
        let states = [("running", load.running.len() - held), ("held", held), ("paused", load.paused)];
        readings.gauges("sandboxes", "Sandboxes on this node", "state", &states);
        let used = load.running.iter().map(|sandbox| sandbox.private_bytes).sum();
        readings.gauge("memory_used_bytes", "The private memory of all running sandboxes", used);
    }
    if let Ok(store) = store {
        let outcomes = [("hit", store.cache_hits), ("miss", store.cache_misses)];
        readings.counters(
            "cache_reads",
            "Reads of a cached chunk, and chunks that reads sent for",
            "outcome",
            &outcomes,
        );
        readings.gauge("cache_used_bytes", "What cached chunks take on disk", store.cache_used_bytes);
        readings.gauge("cache_limit_bytes", "The most that they may", store.cache_limit_bytes);
        readings.counter("store_requests", "Requests to the store", store.requests);
        readings.counter("store_fetched_bytes", "Bytes from the store", store.fetched_bytes);
        readings.counter("store_uploaded_bytes", "Bytes to the store", store.uploaded_bytes);
        let backlog = store.pending_records as u64;
        readings.gauge("upload_backlog", "Snapshots, pauses and templates that are not in the store yet", backlog);
    }
}

//! Describes, drains and checks the node, and collects its store's garbage.

use aenv_api_types::{self as api, DefaultTemplateState, DrainUntil, MemoryRoom, ProblemArea, Seconds};
use aenv_orchestrator::{Area, CapacityError, Collect, MemoryPressure, Problem, SandboxLoad, TemplateState};
use http::StatusCode;

use super::{Local, refuse_node_choice};
use crate::control::validate::V2_TIMEOUT;
use crate::control::{Answer, ApiError, Caller, Nodes, views};

fn template_view((name, state): (String, TemplateState)) -> api::DefaultTemplate {
    let (status, detail) = match state {
        TemplateState::Ready => (DefaultTemplateState::Ready, None),
        TemplateState::Building { step } => (DefaultTemplateState::Building, Some(step.to_string())),
        TemplateState::Failed { cause } => (DefaultTemplateState::Error, Some(cause)),
    };
    api::DefaultTemplate { name, status, detail }
}

fn load_view(SandboxLoad { info, cpu_time, private_bytes, is_held }: &SandboxLoad) -> api::SandboxLoad {
    api::SandboxLoad {
        sandbox_id: info.id.to_string(),
        alias: views::alias(info).to_owned(),
        memory_mb: info.size.memory_mib,
        cpu_seconds: cpu_time.as_secs_f64(),
        private_bytes: *private_bytes,
        held: *is_held,
    }
}

fn problem_view(Problem { area, message, affects }: Problem) -> api::Problem {
    let area = match area {
        Area::Catalog => ProblemArea::Catalog,
        Area::Layers => ProblemArea::Layers,
        Area::Store => ProblemArea::Store,
    };
    api::Problem { area, node: None, message, affects: affects.into_iter().collect() }
}

#[async_trait::async_trait]
impl Nodes for Local {
    async fn get_node(&self, caller: &Caller, request: api::GetNode) -> Answer<api::Node> {
        refuse_node_choice(&request.query)?;
        let team = caller.team()?;
        self.node.monitor.check_daemon().await?;
        let (platform, store) = (self.node.monitor.platform(), self.node.monitor.store_status().await?);
        let (pool, memory) = (self.node.monitor.pool_status(), self.node.monitor.memory_status());
        Ok(api::Node {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            domain: self.info.domain.clone(),
            team: views::team(team),
            keys_problem: self.info.keys.problem().filter(|_| team.is_operator()),
            draining: self.node.admission.is_draining(),
            vmm: platform.vmm.to_owned(),
            vmm_version: platform.vmm_version.to_owned(),
            vmm_reason: platform.vmm_reason.to_owned(),
            emulated: platform.emulated,
            disks: platform.disks.to_owned(),
            disks_reason: platform.disks_reason.to_owned(),
            templates: self.node.templates.built_in_states().into_iter().map(template_view).collect(),
            pool: api::PoolStatus { size: pool.size, sandboxes: pool.sandboxes, prepared_vms: pool.prepared_vms },
            memory: api::MemoryStatus {
                room: match memory.pressure {
                    MemoryPressure::Low => MemoryRoom::Plenty,
                    MemoryPressure::High => MemoryRoom::Short,
                    MemoryPressure::Critical => MemoryRoom::Out,
                },
                available_mb: memory.available_mib,
                promised_mb: memory.promised_mib,
                held_sandboxes: memory.held,
                reclaims: memory.reclaims,
            },
            store: api::StoreStatus {
                location: if team.is_operator() { store.location } else { String::new() },
                pending_records: store.pending_records,
                requests: store.requests,
                fetched_bytes: store.fetched_bytes,
                uploaded_bytes: store.uploaded_bytes,
            },
            cache: api::CacheStatus {
                limit_bytes: store.cache_limit_bytes,
                used_bytes: store.cache_used_bytes,
                hits: store.cache_hits,
                misses: store.cache_misses,
                wait_seconds: store.wait.as_secs(),
            },
        })
    }

    async fn get_node_load(&self, caller: &Caller, request: api::GetNodeLoad) -> Answer<api::NodeLoad> {
        refuse_node_choice(&request.query)?;
        let load = self.node.monitor.load(caller.team()?).await?;
        let running = load.running.iter().map(load_view).collect();
        Ok(api::NodeLoad { cpu_count: load.cpu_count, memory_mb: load.memory_mib, paused: load.paused, running })
    }

    async fn get_size(&self, caller: &Caller, request: api::GetSize) -> Answer<api::SandboxSize> {
        let new = self.new_sandbox(caller.team()?, request.body, V2_TIMEOUT)?;
        let (cpu_count, memory_mb) = self.node.sandboxes.size_of(&new).await?;
        Ok(api::SandboxSize { cpu_count, memory_mb })
    }

    async fn list_nodes(&self, _: &Caller, _: api::ListNodes) -> Answer<Vec<api::ClusterNode>> {
        Err(ApiError::new(StatusCode::NOT_FOUND, "this is a node; only a gateway lists the nodes of a cluster"))
    }

    async fn drain_node(&self, _: &Caller, request: api::DrainNode) -> Answer<api::Drained> {
        refuse_node_choice(&request.query)?;
        let to_store = request.body.wait_for != Some(DrainUntil::Disk);
        if let Some(cluster) = self.cluster.clone().filter(|_| to_store) {
            return Ok(cluster.drain().await);
        }
        let drained = self.node.sandboxes.drain(to_store).await;
        let failed = drained.failed.into_iter().map(|(id, error)| (id.to_string(), error.to_string())).collect();
        Ok(api::Drained {
            paused: drained.paused.iter().map(ToString::to_string).collect(),
            failed,
            ..Default::default()
        })
    }

    async fn reopen_node(&self, _: &Caller, request: api::ReopenNode) -> Answer<()> {
        refuse_node_choice(&request.query)?;
        self.node.admission.reopen();
        Ok(())
    }

    async fn check_node(&self, _: &Caller, request: api::CheckNode) -> Answer<api::CheckReport> {
        refuse_node_choice(&request.query)?;
        let checked = self.node.maintenance.fsck(request.body.read_store == Some(true)).await?;
        Ok(api::CheckReport {
            local_blobs: checked.local_blobs,
            store_records: checked.store_records,
            store_blobs: checked.store_blobs,
            problems: checked.problems.into_iter().map(problem_view).collect(),
        })
    }

    async fn collect_garbage(&self, _: &Caller, request: api::CollectGarbage) -> Answer<api::Collected> {
        let (options, defaults) = (request.body, Collect::default());
        let dry_run = options.dry_run == Some(true);
        let min_age = options.min_age_seconds.map_or(defaults.min_age, Seconds::duration);
        let keep_cache = options.keep_cache_seconds.map_or(defaults.keep_cache, Seconds::duration);
        let collected = self.node.maintenance.collect(Collect { dry_run, min_age, keep_cache }).await?;
        Ok(api::Collected {
            dry_run,
            cache_entries: collected.cache_entries,
            blobs: collected.blobs,
            pieces: collected.pieces,
            bytes: collected.bytes,
            kept_bytes: collected.kept_bytes,
        })
    }

    /// This call needs no key, so its errors name nothing.
    async fn check_readiness(&self, _: &Caller, _: api::CheckReadiness) -> Answer<()> {
        let not_ready = |cause: &str| Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, cause));
        let has = |state: fn(&TemplateState) -> bool| self.node.templates.built_in_states().values().any(state);
        match self.node.monitor.check_daemon().await {
            Err(_) => not_ready("uvm-ublk-daemon does not answer"),
            _ if self.node.admission.is_draining() => Err(CapacityError::Draining.into()),
            _ if has(|state| matches!(state, TemplateState::Failed { .. })) => {
                not_ready("a default template has failed; `aenv doctor` says why")
            }
            _ if has(|state| matches!(state, TemplateState::Building { .. })) => {
                not_ready("the default templates are being built")
            }
            Ok(()) => Ok(()),
        }
    }

    async fn get_node_metrics(&self, _: &Caller, _: api::GetNodeMetrics) -> Answer<api::OpenMetrics> {
        Ok(api::OpenMetrics::new(self.meters.scrape(&self.node).await))
    }

    async fn get_authority(&self, _: &Caller, _: api::GetAuthority) -> Answer<api::Certificate> {
        let none = || ApiError::new(StatusCode::NOT_FOUND, "this node has a certificate of its own");
        self.info.authority.clone().map(api::Certificate::new).ok_or_else(none)
    }
}

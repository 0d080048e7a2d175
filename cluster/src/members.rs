//! The addresses of the nodes' cluster ports, from Kubernetes.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use aenv_service::tasks::spawn_essential;
use futures_util::StreamExt;
use kube::core::{ApiResource, Object};
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, Client};
use serde::Deserialize;
use tokio::sync::watch;

use crate::Result;

const PORT_NAME: &str = "cluster";

/// The few fields of a pod that tell its address. Kubernetes' whole type would be a tenth of the server's code.
type Pod = Object<PodSpec, PodStatus>;

#[derive(Debug, Clone, Deserialize)]
struct PodSpec {
    containers: Vec<Container>,
}

#[derive(Debug, Clone, Deserialize)]
struct Container {
    ports: Option<Vec<Port>>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Port {
    name: Option<String>,
    container_port: u16,
}

#[derive(Debug, Clone, Default, Deserialize)]
struct PodStatus {
    phase: Option<String>,
    #[serde(rename = "podIP")]
    pod_ip: Option<String>,
}

/// The addresses, or `None` until Kubernetes has listed them.
pub type Members = watch::Receiver<Option<BTreeSet<String>>>;

pub fn listed(addresses: &[String]) -> Members {
    watch::channel(Some(addresses.iter().cloned().collect())).1
}

/// Watches the pods with these labels in this pod's namespace. While the API server is down, the list stays as it was.
pub async fn of_pods(labels: &str) -> Result<Members> {
    let _ = tokio_rustls::rustls::crypto::aws_lc_rs::default_provider().install_default();
    let resource = ApiResource::erase::<k8s_openapi::api::core::v1::Pod>(&());
    let api = Api::<Pod>::default_namespaced_with(Client::try_default().await.map_err(Box::new)?, &resource);
    let writer = reflector::store::Writer::new(resource);
    let (pods, (sender, members)) = (writer.as_reader(), watch::channel(None));
    let changes = watcher(api, watcher::Config::default().labels(labels)).default_backoff();
    let mut changes = changes.modify(|pod| pod.metadata.managed_fields = None).reflect(writer).boxed();
    spawn_essential("watch the nodes' pods", async move {
        while let Some(change) = changes.next().await {
            match change {
                Err(error) => tracing::warn!("cannot follow the nodes' pods: {error}"),
                Ok(watcher::Event::Init | watcher::Event::InitApply(_)) => {}
                Ok(_) => drop(sender.send_replace(Some(pods.state().iter().filter_map(|pod| address(pod)).collect()))),
            }
        }
    });
    Ok(members)
}

/// A pod that is not ready, or is being deleted, still has sandboxes.
fn address(pod: &Pod) -> Option<String> {
    let status =
        pod.status.as_ref().filter(|status| !matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")))?;
    let mut ports = pod.spec.containers.iter().flat_map(|container| container.ports.iter().flatten());
    let port = ports.find(|port| port.name.as_deref() == Some(PORT_NAME))?.container_port;
    Some(SocketAddr::new(status.pod_ip.as_ref()?.parse().ok()?, port).to_string())
}

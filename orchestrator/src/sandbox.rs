//! A running sandbox. One task owns it: requests, its deadline and its VMM's exit reach that task as events, so any
//! two of them happen in some order, and the sandbox ends exactly once.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use crate::catalog::Table;
use crate::error::{Error, Result};
use crate::link::{GuestStream, Link};
use crate::machine::explain;
use crate::node::Node;
use crate::snapshot::Shape;

/// This is also its record in the catalog.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SandboxInfo {
    pub id: String,
    pub template: String,
    pub shape: Shape,
    pub access_token: String,
    pub metadata: BTreeMap<String, String>,
    pub started_at: Timestamp,
    pub ends_at: Timestamp,
}

pub struct Sandbox {
    info: RwLock<Arc<SandboxInfo>>,
    link: Link,
    requests: mpsc::Sender<(Request, oneshot::Sender<Result<()>>)>,
}

enum Request {
    SetDeadline(Timestamp),
    ExtendDeadline(Timestamp),
    Kill,
}

pub(crate) fn from_now(timeout: Duration) -> Timestamp {
    Timestamp::now().checked_add(timeout).unwrap_or(Timestamp::MAX)
}

impl Sandbox {
    /// Enters a sandbox in the node's table and starts its task. It holds `place` until it has ended.
    pub(crate) fn run(
        node: &Arc<Node>,
        info: SandboxInfo,
        link: Link,
        place: Option<OwnedSemaphorePermit>,
    ) -> Arc<Self> {
        let (requests, inbox) = mpsc::channel(16);
        let sandbox = Arc::new(Self { info: RwLock::new(info.into()), link, requests });
        node.enter(sandbox.clone());
        tokio::spawn(sandbox.clone().own(node.clone(), inbox, place));
        sandbox
    }

    pub fn info(&self) -> Arc<SandboxInfo> {
        self.info.read().clone()
    }

    /// Counts from now, and may shorten the sandbox's life.
    pub async fn set_timeout(&self, timeout: Duration) -> Result<()> {
        self.ask(Request::SetDeadline(from_now(timeout))).await
    }

    /// Makes sure that it lives at least this much longer.
    pub async fn extend(&self, timeout: Duration) -> Result<()> {
        self.ask(Request::ExtendDeadline(from_now(timeout))).await
    }

    /// Returns when all that it held is free.
    pub async fn kill(&self) -> Result<()> {
        self.ask(Request::Kill).await
    }

    /// Connects to a port in the guest, also one that is bound to its loopback only.
    pub async fn connect(&self, port: u16) -> Result<GuestStream> {
        self.link.connect_for_user(port).await
    }

    async fn ask(&self, request: Request) -> Result<()> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.requests.send((request, reply)).await;
        outcome.await.unwrap_or_else(|_| Err(Error::UnknownSandbox { id: self.info().id.clone(), ended: None }))
    }

    async fn own(
        self: Arc<Self>,
        node: Arc<Node>,
        mut inbox: mpsc::Receiver<(Request, oneshot::Sender<Result<()>>)>,
        place: Option<OwnedSemaphorePermit>,
    ) {
        let id = &self.info().id;
        let mut exit = std::pin::pin!(node.daemon.wait(id));
        let (mut killer, mut failure) = (None, None);
        loop {
            let ends_at = self.info().ends_at;
            let left = Duration::try_from(Timestamp::now().duration_until(ends_at)).unwrap_or_default();
            tokio::select! {
                Some((request, reply)) = inbox.recv() => match request {
                    Request::SetDeadline(deadline) => drop(reply.send(self.move_deadline(&node, deadline).await)),
                    Request::ExtendDeadline(deadline) if deadline <= ends_at => drop(reply.send(Ok(()))),
                    Request::ExtendDeadline(deadline) => drop(reply.send(self.move_deadline(&node, deadline).await)),
                    Request::Kill => {
                        tracing::info!("sandbox {id} was killed");
                        killer = Some(reply);
                        break;
                    }
                },
                () = tokio::time::sleep(left) => {
                    tracing::info!("sandbox {id} timed out");
                    break;
                }
                console = &mut exit => {
                    let cause = explain(Error::Stopped, console.unwrap_or_default());
                    tracing::warn!("sandbox {id} ended because {cause}");
                    failure = Some(cause.to_string());
                    break;
                }
            }
        }
        // Out of the table first: a client whose stream is cut asks at once whether the sandbox still runs.
        node.leave(id, failure);
        drop(inbox);
        self.link.cut();
        // If the server dies between these two, the next one destroys the machine, as nobody's.
        if let Err(error) = node.catalog.delete(Table::Sandboxes, id).await {
            tracing::warn!("the record of sandbox {id} stays until the next start: {error}");
        }
        node.daemon.destroy(id).await;
        drop(place);
        if let Some(killer) = killer {
            let _ = killer.send(Ok(()));
        }
    }

    async fn move_deadline(&self, node: &Node, ends_at: Timestamp) -> Result<()> {
        let info = SandboxInfo { ends_at, ..SandboxInfo::clone(&self.info()) };
        node.catalog.put(Table::Sandboxes, &info.id, &info).await?;
        *self.info.write() = info.into();
        Ok(())
    }
}

//! A fork whose children start on several nodes, from a snapshot in the store.

use std::sync::Arc;
use std::time::Duration;

use crate::create::Started;
use crate::error::Result;
use crate::node::Node;
use crate::sandbox::SandboxInfo;

impl Node {
    /// Children of `parent`, which may be any node's, in the state of that snapshot of it.
    pub async fn fork_from(
        self: &Arc<Self>,
        parent: &SandboxInfo,
        snapshot: &str,
        count: usize,
        timeout: Duration,
    ) -> Result<Vec<Started>> {
        self.require_volumes(parent)?;
        let (_, origin) = self.snapshot_origin(&parent.team, snapshot).await?;
        Ok(self.start_children(parent, origin, count, timeout).await)
    }
}

//! Collecting the claims and pauses that no node can need any more.
//!
//! A claim outlasts its pause for two reasons. The node that made the pause may not know that its write has arrived,
//! and may send it again. And a lease record that names the sandbox may be out of date, so that only the claim tells that the
//! sandbox is not lost.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;

use super::ClusterService;
use super::lease_record::{LEASES, lease_key};
use crate::model::{CLAIMS, NodeId, Result, SANDBOXES, SandboxId};

const AT_ONCE: usize = 16;

/// The sandbox, and the node that paused it. The pauses of release 0.1 do not name their node.
fn parts_of(pause_key: &str) -> Option<(SandboxId, NodeId)> {
    let (sandbox, pause) = pause_key.strip_prefix(SANDBOXES)?.strip_prefix('/')?.split_once('/')?;
    Some((SandboxId::new(sandbox), NodeId::new(pause.split_once('-')?.1)))
}

impl ClusterService {
    /// What this leaves, the store expires after some days.
    pub(crate) async fn collect_claims(&self, min_age: Duration) -> Result<()> {
        let (mut claims, now) = (self.store().list_records(CLAIMS).await?, Timestamp::now());
        claims.retain(|claim| Duration::try_from(now.duration_since(claim.modified)).unwrap_or_default() >= min_age);
        if claims.is_empty() {
            return Ok(());
        }
        let pauses = self.store().list_records(SANDBOXES).await?;
        let pauses: HashSet<String> = pauses.into_iter().map(|listed| listed.key).collect();
        let (mut members, mut named) = (HashSet::new(), HashSet::new());
        for (node, ..) in self.ages().await? {
            named.extend(
                self.lease_record_of(&node).await?.into_iter().flat_map(|record| record.sandboxes).map(|info| info.id),
            );
            members.insert(node);
        }
        let (pauses, members, named) = (&pauses, &members, &named);
        let collect = |claim: aenv_store::Listed| async move {
            let pause = claim.key.replacen(CLAIMS, SANDBOXES, 1);
            let Some((sandbox, maker)) = parts_of(&pause) else { return Ok(()) };
            if pauses.contains(&pause) || named.contains(&sandbox) || self.records.publish_state(&pause).is_some() {
                return Ok(());
            }
            // A member's lease record names each pause that it may yet send. Of any other node, only its own claim tells.
            if members.contains(&maker) || self.claims.claimant(&pause).await? == Some(maker) {
                self.store().delete_record(&claim.key).await?;
            }
            Ok(())
        };
        stream::iter(claims).map(collect).buffer_unordered(AT_ONCE).try_collect().await
    }

    /// Deletes the pauses that were kept to recover the sandboxes of nodes whose lease records are among these expired records.
    pub(crate) async fn collect_lost_pauses(&self, expired: &[String]) -> Result<()> {
        if !expired.iter().any(|key| key.starts_with(LEASES)) {
            return Ok(());
        }
        for listed in self.store().list_records(SANDBOXES).await? {
            if self.claims.claimant(&listed.key).await?.is_some_and(|node| expired.contains(&lease_key(&node))) {
                self.store().delete_record(&listed.key).await?;
            }
        }
        Ok(())
    }
}

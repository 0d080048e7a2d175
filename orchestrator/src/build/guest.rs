//! The guest that a build works in. It is a restore of a guest on standby, so a shape boots once and an image never.

use std::sync::Arc;
use std::time::Duration;

use aenv_egress::Policy;
use aenv_proto::guest::{Prepare, Role};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::CancellationToken;

use super::making::Making;
use super::{Builder, Journal, key};
use crate::agent::Agent;
use crate::error::{Error, Result};
use crate::machine::{Machine, Start, explain, random_id};
use crate::manifest::Manifest;
use crate::storage::Kept;
use crate::team::Team;

/// Lets a closed connection die down. A snapshot must hold none to a host that is no longer there.
pub const SETTLING: Duration = Duration::from_millis(300);

/// One build's means: its journal, its limits, and at times a guest.
pub struct Bench<'a> {
    pub builder: &'a Builder,
    pub journal: Arc<Journal>,
    pub cancel: CancellationToken,
    pub step_limit: Duration,
    guest: Option<(Arc<Machine>, OwnedSemaphorePermit)>,
}

impl<'a> Bench<'a> {
    pub fn new(builder: &'a Builder, journal: Arc<Journal>, cancel: CancellationToken, step_limit: Duration) -> Self {
        Self { builder, journal, cancel, step_limit, guest: None }
    }

    pub fn machine(&self) -> Machine {
        Machine::new(&self.builder.site, random_id(), self.cancel.clone())
    }

    /// Waits for whoever else is making that entry. They may need a guest for it, so ours goes first.
    pub(super) async fn claim(&mut self, key: &str) -> Result<Making> {
        let (builder, cancel) = (self.builder, self.cancel.clone());
        let _on_this_node = match builder.making.try_lock(key) {
            Some(held) => held,
            None => {
                self.dismiss().await;
                cancel.run_until_cancelled(builder.making.lock(key)).await.ok_or(Error::Stopped)?
            }
        };
        let _in_the_cluster = match Box::pin(builder.try_turn(key)).await {
            Ok(turn) => turn,
            Err(()) => {
                self.journal.say(format!("[{}] Waiting for another node that makes the same", self.journal.step()));
                self.dismiss().await;
                cancel.run_until_cancelled(Box::pin(builder.turn(key))).await.ok_or(Error::Stopped)?
            }
        };
        Ok(Making { _on_this_node, _in_the_cluster })
    }

    /// The present guest, or else a new one on the disks of `outline`.
    pub(super) async fn guest(&mut self, outline: &Manifest, role: Role) -> Result<Arc<Machine>> {
        if let Some((machine, _)) = &self.guest {
            return Ok(machine.clone());
        }
        let turn = self.cancel.run_until_cancelled(self.builder.guests.clone().acquire_owned()).await;
        let turn = turn.ok_or(Error::Stopped)?.expect("it is never closed");
        let (standby, site) = (self.standby(outline).await?, &self.builder.site);
        let memory = standby.manifest().memory.clone();
        let layers = memory.iter().flat_map(|memory| memory.layers.clone()).collect();
        if let Err(error) = site.remote.warm(layers).await {
            tracing::debug!("a guest on standby is fetched as it is read: {error}");
        }
        let start = site.storage.keep(Manifest { memory, ..outline.clone() });
        start.mark_as_template();
        let machine = Arc::new(match role {
            Role::Sandbox => self.machine().with_outlet(&Team::OPERATOR, &Policy::default(), Vec::new()),
            Role::Builder => self.machine(),
        });
        let wake = async |agent: Agent, _| {
            agent.wake(role).await?;
            Agent::after_boot(&machine.link).await.map(drop)
        };
        machine.start(&start, Start::SHARED, wake).await?;
        self.guest = Some((machine.clone(), turn));
        Ok(machine)
    }

    /// Lets the guest go after a failure, and adds what the daemon knows of that.
    pub(super) async fn or_dismiss<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let Some((machine, _turn)) = self.guest.take_if(|_| outcome.is_err()) else { return outcome };
        let mut console = machine.destroy().await;
        outcome.map_err(|error| {
            if !matches!(error, Error::Stopped | Error::Agent { .. }) {
                console.tail.clear();
            }
            explain(error, console)
        })
    }

    pub async fn dismiss(&mut self) {
        if let Some((machine, _turn)) = self.guest.take() {
            machine.destroy().await;
        }
    }

    async fn standby(&self, outline: &Manifest) -> Result<Arc<Kept>> {
        let (builder, host) = (self.builder, &self.builder.site.host);
        let empty = Manifest { drives: outline.bays(), ..Manifest::new(outline.shape, Prepare::default()) };
        let key = key("standby", (&host.fingerprint, &host.guest_fingerprint, &empty));
        let _making = (builder.making.lock(&key).await, Box::pin(builder.turn(&key)).await);
        if let Some(cached) = builder.cached(&key).await? {
            return Ok(cached.kept);
        }
        self.journal.say(format!("[{}] Booting the first guest of this size", self.journal.step()));
        let machine = self.machine();
        let capture = async |agent: Agent| {
            drop(agent);
            tokio::time::sleep(SETTLING).await;
            machine.capture(&empty, true, &mut false).await
        };
        let kept = machine.boot(&empty, true, capture).await?.kept;
        machine.destroy().await;
        builder.remember(&key, kept, 0).await.map(|cached| cached.kept)
    }
}

impl Drop for Bench<'_> {
    fn drop(&mut self) {
        if let Some((machine, _)) = self.guest.take() {
            tokio::spawn(async move { machine.destroy().await });
        }
    }
}

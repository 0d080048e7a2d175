//! Reservations and locks that hold among all gateways. For each queue, all gateways choose the same node to keep it.

use aenv_cluster::Key;
use aenv_cluster::rpc::IntoReply;
use aenv_cluster::wire::{Load, ReserveRequest, Resources};
use tonic::Streaming;

use super::client::unavailable;
use super::cluster::Cluster;
use crate::control::Answer;

/// A place in a queue. It lasts until it is dropped, or this gateway dies.
pub struct Reservation(Streaming<Resources>);

impl Reservation {
    pub async fn new(cluster: &Cluster, queue: Key, load: Load) -> Answer<Self> {
        let node = cluster.wait_for(|view| view.nearest(queue)).await?;
        let request = ReserveRequest { queue: Some(queue), resources: Some(load.into()) };
        let ahead = node.channel.streaming_rpc().reserve(request).await.into_reply();
        // A reservation ends with its call, so even a call that was cut can be repeated.
        ahead.map(Self).map_err(|error| unavailable(error.message))
    }

    /// Waits until no other reservation is ahead of this one.
    pub async fn lock(cluster: &Cluster, queue: Key) -> Answer<Self> {
        let mut reservation = Self::new(cluster, queue, [1; 3]).await?;
        while reservation.ahead().await? != [0; 3] {}
        Ok(reservation)
    }

    /// Returns the sum of the reservations ahead: at once the first time, and after that when it has changed.
    pub async fn ahead(&mut self) -> Answer<Load> {
        let ahead = self.0.message().await.ok().flatten();
        ahead.map(Load::from).ok_or_else(|| unavailable("the node that counts starts has gone; try again"))
    }
}

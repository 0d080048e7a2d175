//! The queues of reservations that a node keeps for all gateways, so that each counts what the others have under way.
//! They are kept in memory only: a reservation ends with its connection.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::Key;
use crate::wire::Load;

/// The reservations in the order of their arrival.
type Queue = watch::Sender<BTreeMap<u64, Load>>;

#[derive(Default, Clone)]
pub struct Reservations(Arc<Mutex<HashMap<Key, Queue>>>);

struct Reservation {
    queues: Reservations,
    queue: Key,
    number: u64,
    all: watch::Receiver<BTreeMap<u64, Load>>,
}

impl Reservations {
    /// Reserves `load` until the stream is dropped. The stream gives the sum of the earlier reservations, at once and after
    /// each change.
    pub fn reserve(&self, queue: Key, load: Load) -> BoxStream<'static, Load> {
        let (mut queues, mut number) = (self.0.lock(), 0);
        let sender = queues.entry(queue).or_default();
        let all = sender.subscribe();
        sender.send_modify(|all| {
            number = all.last_key_value().map_or(0, |(last, _)| last + 1);
            all.insert(number, load);
        });
        let reservation = Reservation { queues: self.clone(), queue, number, all };
        stream::unfold((reservation, None), async |(mut reservation, last)| {
            let number = reservation.number;
            let ahead = |all: &BTreeMap<u64, Load>| -> Load {
                std::array::from_fn(|index| all.range(..number).map(|(_, load)| load[index]).sum())
            };
            let now = ahead(&*reservation.all.wait_for(|all| Some(ahead(all)) != last).await.ok()?);
            Some((now, (reservation, Some(now))))
        })
        .boxed()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut queues = self.queues.0.lock();
        queues[&self.queue].send_modify(|all| _ = all.remove(&self.number));
        if self.all.borrow().is_empty() {
            queues.remove(&self.queue);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn each_hears_only_of_those_ahead_until_they_leave() {
        let queues = Reservations::default();
        let [mut first, second, mut third] = [1, 2, 4].map(|size| queues.reserve(Key(1), [1, size, 0]));
        assert_eq!([first.next().await.unwrap(), third.next().await.unwrap()], [[0; 3], [2, 3, 0]]);
        drop(second);
        assert_eq!(third.next().await.unwrap(), [1, 1, 0]);
        assert!(first.next().now_or_never().is_none());
        drop((first, third));
        assert!(queues.0.lock().is_empty());
    }
}

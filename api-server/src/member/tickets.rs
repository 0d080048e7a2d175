//! The queues that this node keeps for all gateways, so that each counts the starts that the others have under way.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use aenv_cluster::wire::{Load, Ticket};
use aenv_cluster::{Key, lines};
use axum::body::Body;
use futures_util::stream;
use parking_lot::Mutex;
use tokio::sync::watch;

type Queue = watch::Sender<BTreeMap<u64, Load>>;

#[derive(Default, Clone)]
pub struct Queues(Arc<Mutex<HashMap<Key, Queue>>>);

struct Place {
    queues: Queues,
    queue: Key,
    number: u64,
    all: watch::Receiver<BTreeMap<u64, Load>>,
}

impl Queues {
    /// What is ahead, now and after each change.
    pub fn join(&self, Ticket { queue, load }: Ticket) -> Body {
        let (mut queues, mut number) = (self.0.lock(), 0);
        let sender = queues.entry(queue).or_default();
        let all = sender.subscribe();
        sender.send_modify(|all| {
            number = all.last_key_value().map_or(0, |(last, _)| last + 1);
            all.insert(number, load);
        });
        let place = Place { queues: self.clone(), queue, number, all };
        lines::body(stream::unfold((place, None), async |(mut place, last)| {
            let number = place.number;
            let ahead = |all: &BTreeMap<u64, Load>| -> Load {
                std::array::from_fn(|index| all.range(..number).map(|(_, load)| load[index]).sum())
            };
            let now = ahead(&*place.all.wait_for(|all| Some(ahead(all)) != last).await.ok()?);
            Some((lines::encode(&now), (place, Some(now))))
        }))
    }
}

impl Drop for Place {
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
    use futures_util::{FutureExt, StreamExt};

    use super::*;

    #[tokio::test]
    async fn each_hears_only_of_those_ahead_until_they_leave() {
        let queues = Queues::default();
        let [mut first, second, mut third] =
            [1, 2, 4].map(|size| lines::decode::<Load>(queues.join(Ticket { queue: Key(1), load: [1, size, 0] })));
        assert_eq!([first.next().await.unwrap().unwrap(), third.next().await.unwrap().unwrap()], [[0; 3], [2, 3, 0]]);
        drop(second);
        assert_eq!(third.next().await.unwrap().unwrap(), [1, 1, 0]);
        assert!(first.next().now_or_never().is_none());
        drop((first, third));
        assert!(queues.0.lock().is_empty());
    }
}

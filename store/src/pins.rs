//! Pins, with which a node protects blobs that no record may name yet. No lock that `pin` needs is held across a
//! request.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{Result, Store, envelope, random_name};

pub const PINS: &str = "pins";
pub const PIN_TTL: Duration = Duration::from_secs(7 * 24 * 3600);
const RENEW_AFTER: Duration = Duration::from_secs(3600);
/// How long `pin` relies on an earlier write that `repin` has not renewed.
const TRUST_FOR: Duration = Duration::from_secs(24 * 3600);

#[derive(Serialize, Deserialize)]
pub struct Pin {
    pub blobs: BTreeSet<String>,
    /// Set if an upload of `blobs` began with this pin.
    pub uploading: bool,
}

#[derive(Default)]
pub struct Pins {
    state: Mutex<State>,
    one_repin: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    /// The blobs in a stored pin that no `repin` is about to drop, each with the time at which that pin was written.
    pinned: HashMap<String, SystemTime>,
    /// The blobs of the calls under way, each with the number of those calls.
    held: HashMap<String, usize>,
    /// The blobs of the calls that have ended since `repin` last began.
    released: HashSet<String>,
    /// The pins of uploads under way, which `repin` leaves alone because their age matters.
    markers: HashSet<String>,
    /// When `repin` last succeeded.
    renewed: Option<SystemTime>,
    /// Whether the store may hold pins or markers that `pinned` does not show.
    has_stale_pins: bool,
    serial: u64,
}

/// Keeps `repin` from dropping the blobs of a call.
pub struct PinGuard<'a> {
    pins: &'a Pins,
    ids: Vec<String>,
    markers: Vec<String>,
    has_stale_pins: bool,
}

impl Pins {
    pub fn hold(&self, ids: &[String]) -> PinGuard<'_> {
        let mut state = self.state.lock();
        for id in ids {
            *state.held.entry(id.clone()).or_default() += 1;
        }
        PinGuard { pins: self, ids: ids.to_vec(), markers: Vec::new(), has_stale_pins: false }
    }

    pub fn is_marker(&self, name: &str) -> bool {
        self.state.lock().markers.contains(name)
    }
}

impl Drop for PinGuard<'_> {
    fn drop(&mut self) {
        let mut state = self.pins.state.lock();
        for id in self.ids.drain(..) {
            if let Some(calls) = state.held.remove(&id).filter(|&calls| calls > 1) {
                state.held.insert(id.clone(), calls - 1);
            }
            state.released.insert(id);
        }
        state.markers.retain(|name| !self.markers.contains(name));
        state.has_stale_pins |= self.has_stale_pins;
    }
}

impl State {
    /// Names ascend, so that a listing in order cannot miss both a pin and the one that replaces it.
    fn next_name(&mut self, node: &str) -> String {
        self.serial = self.serial.saturating_add(1).max(jiff::Timestamp::now().as_microsecond().unsigned_abs());
        format!("{PINS}/{node}/{:016x}-{}", self.serial, random_name())
    }

    fn add_calls(&self, blobs: &mut BTreeSet<String>) {
        blobs.extend(self.held.keys().chain(&self.released).cloned());
    }
}

impl Store {
    /// Protects these blobs from garbage collection with one small write. Blobs that this node has already pinned cost
    /// nothing. A blob is safe only if a record or a pin still named it when this call returned.
    pub async fn pin(&self, ids: &[String]) -> Result<()> {
        let mut hold = self.pins.hold(ids);
        let (name, blobs) = {
            let mut state = self.pins.state.lock();
            let new = ids.iter().filter(|&id| !is_within(state.pinned.get(id).copied(), TRUST_FOR));
            let blobs = BTreeSet::from_iter(new.cloned());
            if blobs.is_empty() {
                return Ok(());
            }
            (state.next_name(&self.node), blobs)
        };
        hold.has_stale_pins = true;
        self.write_pin(&name, Pin { blobs, uploading: false }).await?;
        hold.has_stale_pins = false;
        Ok(())
    }

    /// Replaces all of this node's pins, including those of its earlier runs, with the blobs that `needed` returns and
    /// those of running uploads. It calls `needed` only after every `pin` that it may undo has returned. It writes only
    /// if the set of blobs has changed or the stored pin is an hour old.
    pub async fn repin(&self, needed: impl FnOnce() -> HashSet<String> + Send) -> Result<()> {
        let _alone = self.pins.one_repin.lock().await;
        self.pins.state.lock().released.clear();
        let mut blobs = BTreeSet::from_iter(needed());
        let renewed = {
            let mut state = self.pins.state.lock();
            state.add_calls(&mut blobs);
            let same = blobs.len() == state.pinned.len() && blobs.iter().all(|id| state.pinned.contains_key(id));
            if same && !state.has_stale_pins && is_within(state.renewed, RENEW_AFTER) {
                return Ok(());
            }
            (state.has_stale_pins, state.renewed) = (false, None);
            SystemTime::now()
        };

        let listed = self.objects.list(&format!("{PINS}/{}", self.node)).await?;
        let mut old = Vec::from_iter(listed.into_iter().map(|entry| entry.name));
        let name = {
            let mut state = self.pins.state.lock();
            // Calls that began before this point may rely on a listed pin. Later calls find their blobs in the new pin
            // or write their own.
            state.add_calls(&mut blobs);
            state.pinned.retain(|id, _| blobs.contains(id));
            state.serial = old.iter().filter_map(|name| serial(name)).fold(state.serial, u64::max);
            old.retain(|name| !state.markers.contains(name));
            state.next_name(&self.node)
        };
        self.write_pin(&name, Pin { blobs, uploading: false }).await?;
        self.objects.delete(&old).await?;
        self.pins.state.lock().renewed = Some(renewed);
        Ok(())
    }

    pub(crate) async fn pin_upload(&self, hold: &mut PinGuard<'_>) -> Result<()> {
        let name = {
            let mut state = self.pins.state.lock();
            let name = state.next_name(&self.node);
            state.markers.insert(name.clone());
            name
        };
        hold.markers.push(name.clone());
        hold.has_stale_pins = true;
        self.write_pin(&name, Pin { blobs: hold.ids.iter().cloned().collect(), uploading: true }).await
    }

    async fn write_pin(&self, name: &str, pin: Pin) -> Result<()> {
        let now = SystemTime::now();
        self.objects.put(name, envelope::to_json(&pin)).await?;
        self.pins.state.lock().pinned.extend(pin.blobs.into_iter().map(|id| (id, now)));
        Ok(())
    }
}

fn serial(name: &str) -> Option<u64> {
    u64::from_str_radix(name.rsplit('/').next()?.split_once('-')?.0, 16).ok()
}

fn is_within(time: Option<SystemTime>, limit: Duration) -> bool {
    time.and_then(|time| time.elapsed().ok()).is_some_and(|elapsed| elapsed < limit)
}

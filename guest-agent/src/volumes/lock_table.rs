//! The locks that this guest's processes have on one file, by the rules of `fcntl` and `flock`.

use aenv_proto::volume::{Lock, LockKind};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct HeldLock {
    pub lock: Lock,
    /// The kernel's name for a process, or for an open file.
    pub owner: u64,
    /// The open file through which it was taken.
    pub handle: u64,
    pub pid: u32,
    /// The server no longer has this lock. It still blocks this guest's other processes, since its owner still runs.
    pub is_lost: bool,
}

#[derive(Clone, Default)]
pub struct LockTable(pub Vec<HeldLock>);

impl LockTable {
    pub fn blocker(&self, wanted: &HeldLock) -> Option<HeldLock> {
        self.0.iter().find(|held| held.owner != wanted.owner && held.lock.excludes(&wanted.lock)).copied()
    }

    /// Returns the locks that the owner of `range` has within it.
    pub fn under<'t>(&'t self, range: &'t HeldLock) -> impl Iterator<Item = &'t HeldLock> {
        self.0.iter().filter(|held| held.owner == range.owner && held.lock.overlaps(&range.lock))
    }

    pub fn has_lost(&self, owner: u64) -> bool {
        self.0.iter().any(|held| held.owner == owner && held.is_lost)
    }

    /// Returns the locks that the server should have.
    pub fn valid(&self) -> Vec<Lock> {
        self.0.iter().filter(|held| !held.is_lost).map(|held| held.lock).collect()
    }

    /// Cuts the range out of its owner's locks.
    pub fn unlock(&mut self, range: &HeldLock) {
        let (Lock { first, last, .. }, mut rests) = (range.lock, Vec::new());
        for held in self.0.extract_if(.., |held| held.owner == range.owner && held.lock.overlaps(&range.lock)) {
            if held.lock.first < first {
                rests.push(HeldLock { lock: Lock { last: first - 1, ..held.lock }, ..held });
            }
            if held.lock.last > last {
                rests.push(HeldLock { lock: Lock { first: last + 1, ..held.lock }, ..held });
            }
        }
        self.0.append(&mut rests);
    }

    /// Adds a lock. It replaces what its owner had in that range, and merges with neighbours of the same kind.
    pub fn lock(&mut self, mut new: HeldLock) {
        self.unlock(&new);
        let HeldLock { owner, lock, .. } = new;
        let is_neighbour = |held: &mut HeldLock| {
            (held.owner, held.lock.kind, held.lock.exclusive) == (owner, LockKind::Fcntl, lock.exclusive)
                && (held.lock.last + 1 == lock.first || lock.last + 1 == held.lock.first)
        };
        for held in self.0.extract_if(.., is_neighbour) {
            (new.lock.first, new.lock.last) = (new.lock.first.min(held.lock.first), new.lock.last.max(held.lock.last));
        }
        self.0.push(new);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held(owner: u64, exclusive: bool, first: u64, last: u64) -> HeldLock {
        let lock = Lock { kind: LockKind::Fcntl, exclusive, first, last };
        HeldLock { lock, owner, handle: 0, pid: 0, is_lost: false }
    }

    fn ranges(table: &LockTable) -> Vec<(u64, u64, bool)> {
        let mut ranges: Vec<_> = table.valid().iter().map(|lock| (lock.first, lock.last, lock.exclusive)).collect();
        ranges.sort_unstable();
        ranges
    }

    #[test]
    fn an_owners_ranges_split_and_merge() {
        let mut table = LockTable::default();
        table.lock(held(1, false, 0, 99));
        table.lock(held(1, true, 10, 19));
        assert_eq!(ranges(&table), [(0, 9, false), (10, 19, true), (20, 99, false)]);
        table.lock(held(1, false, 10, 19));
        assert_eq!(ranges(&table), [(0, 99, false)]);
        table.unlock(&held(2, false, 0, 99));
        table.unlock(&held(1, false, 50, i64::MAX as u64));
        assert_eq!(ranges(&table), [(0, 49, false)]);
    }

    #[test]
    fn only_another_owners_lock_of_the_same_kind_is_in_the_way() {
        let (shared, exclusive) = (held(1, false, 0, 9), held(1, true, 10, 19));
        let table = LockTable(vec![shared, exclusive]);
        assert_eq!(table.blocker(&held(2, true, 9, 9)), Some(shared));
        assert_eq!(table.blocker(&held(2, false, 0, 10)), Some(exclusive));
        let flock = HeldLock { lock: Lock { kind: LockKind::Flock, ..exclusive.lock }, owner: 2, ..exclusive };
        for free in [held(2, false, 0, 9), held(2, true, 20, 20), held(1, true, 0, 99), flock] {
            assert_eq!(table.blocker(&free), None);
        }
    }
}

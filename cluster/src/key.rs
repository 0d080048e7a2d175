//! Hashes that stand for what a node may have, and rendezvous hashing, which ranks the nodes for each of them.

#[derive(Clone, Copy, PartialEq, Eq, Hash, prost::Message)]
pub struct Key(#[prost(fixed64, tag = "1")] pub u64);

impl Key {
    pub fn of(parts: &[&str]) -> Self {
        let mut hasher = blake3::Hasher::new();
        for part in parts {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part.as_bytes());
        }
        Self::of_digest(hasher.finalize().as_bytes())
    }

    pub fn of_digest(digest: &[u8; 32]) -> Self {
        Self(u64::from_le_bytes(std::array::from_fn(|index| digest[index])))
    }

    /// A template, an image or a snapshot that sandboxes have started from.
    pub fn origin(team: &str, name: &str) -> Self {
        Self::of(&["origin", team, name])
    }

    /// A snapshot that the node took, and that may not be in the store yet.
    pub fn snapshot(id: &str) -> Self {
        Self::of(&["snapshot", id])
    }

    /// A sandbox that has failed on the node, which can say why.
    pub fn failure(sandbox: &str) -> Self {
        Self::of(&["failure", sandbox])
    }

    /// A template whose builds and their logs the node has.
    pub fn builds(team: &str, template_id: &str) -> Self {
        Self::of(&["builds", team, template_id])
    }

    pub fn volume(id: &str) -> Self {
        Self::of(&["volume", id])
    }

    /// A team's volumes and secrets, which stay on one node, the team's home node.
    pub fn home(team: &str) -> Self {
        Self::of(&["home", team])
    }

    /// The sandboxes that a request with this idempotency key has made.
    pub fn request(team: &str, idempotency_key: &str) -> Self {
        Self::of(&["request", team, idempotency_key])
    }

    /// The distance is lower for the nodes that come first. All members compute the same one, and a node that joins or
    /// leaves does not change the order of the others.
    pub fn distance(self, node: Self) -> u64 {
        let mixed = (self.0 ^ node.0).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ (mixed >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93)
    }
}

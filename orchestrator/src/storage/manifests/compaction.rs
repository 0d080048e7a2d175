//! Choosing which layers to merge.
//!
//! Reads cost the same at any depth, so a merge is worth its writes in two cases only. Layers that every stack has
//! either all or none of can be replaced outright, which frees what they hide of each other. And a stack must stay
//! well below the limit of 255 layers, even if that means a copy of layers that earlier snapshots go on needing.

use rapidhash::RapidHashMap;

/// Fewer inseparable layers than this are left as they are.
const MIN_RUN: usize = 8;
/// More layers of its own than this make a stack too deep.
const MAX_DEPTH: usize = 64;
/// How many layers of such a stack are merged.
const WINDOW: usize = 16;
/// What a layer costs beside its data, so that tiny ones count as equal.
const OVERHEAD_BYTES: u64 = 1 << 20;

/// Chooses the layers to merge next. Only the layers in `sizes` may be merged.
pub fn next_merge<'a>(stacks: &[&'a [String]], sizes: &RapidHashMap<&String, u64>) -> Option<&'a [String]> {
    let cost = |layers: &[String]| layers.iter().map(|layer| sizes[layer] + OVERHEAD_BYTES).sum::<u64>();
    let parts = |stack: &&'a [String]| stack.split(|layer| !sizes.contains_key(layer));

    // Most of a node's stacks are too short for any merge, and only count as users.
    let long = || stacks.iter().filter(|stack| stack.len() >= MIN_RUN);
    long().next()?;
    let deep: Vec<&[String]> = long().copied().filter(|stack| parts(stack).flatten().count() > MAX_DEPTH).collect();
    let (users, deep_users) = (count_users(stacks), count_users(&deep));
    // The cheapest for each stack that it helps. Large layers, merged ones among them, so wait for their like.
    let price = |window: &&[String]| cost(window) / deep_users[&window[WINDOW - 1]];
    let for_depth = || deep.iter().flat_map(parts).flat_map(|part| part.windows(WINDOW)).min_by_key(price);

    let inseparable = long().flat_map(parts).flat_map(|part| part.chunk_by(|a, b| users[a] == users[b]));
    // A layer is written again only along with as much that is newer, so each byte is written a logarithmic number of times.
    let tier = |run: &'a [String]| {
        (0..(run.len() + 1).saturating_sub(MIN_RUN))
            .map(|first| &run[first..])
            .find(|tier| cost(&tier[..1]) <= cost(&tier[1..]))
    };
    inseparable.into_iter().find_map(tier).or_else(for_depth)
}

fn count_users<'a>(stacks: &[&'a [String]]) -> RapidHashMap<&'a String, u64> {
    let mut users = RapidHashMap::default();
    for layer in stacks.iter().copied().flatten() {
        *users.entry(layer).or_default() += 1;
    }
    users
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: u64 = 8 << 20;

    /// Stacks on a template, whose layers never overlap.
    #[derive(Default)]
    struct Model {
        stacks: Vec<Vec<String>>,
        sizes: RapidHashMap<String, u64>,
        written: u64,
    }

    impl Model {
        fn layer(&mut self, bytes: u64) -> String {
            let name = self.sizes.len().to_string();
            self.sizes.insert(name.clone(), bytes);
            name
        }

        /// One more step on top of a stack, which stays as a snapshot or does not.
        fn step(&mut self, on: Option<usize>, keep: bool) -> usize {
            let below = on.map_or(vec!["template".to_owned()], |on| self.stacks[on].clone());
            let stack = [below, vec![self.layer(STEP)]].concat();
            if let Some(on) = on.filter(|_| !keep) {
                self.stacks.remove(on);
            }
            self.stacks.push(stack);
            self.stacks.len() - 1
        }

        fn compact(&mut self) {
            loop {
                let stacks: Vec<&[String]> = self.stacks.iter().map(Vec::as_slice).collect();
                let sizes = self.sizes.iter().map(|(layer, bytes)| (layer, *bytes)).collect();
                let Some(run) = next_merge(&stacks, &sizes).map(<[_]>::to_vec) else { return };
                let bytes = run.iter().map(|layer| self.sizes[layer]).sum();
                let merged = self.layer(bytes);
                self.written += bytes;
                for stack in &mut self.stacks {
                    if let Some(first) = stack.windows(run.len()).position(|window| window == run) {
                        stack.splice(first..first + run.len(), [merged.clone()]);
                    }
                }
            }
        }

        fn chain(steps: usize, keep: bool, compact_every: usize) -> Self {
            let (mut model, mut head) = (Self::default(), None);
            for step in 1..=steps {
                head = Some(model.step(head, keep));
                if step % compact_every == 0 {
                    model.compact();
                }
            }
            assert!(model.stacks.iter().all(|stack| stack[0] == "template"));
            model
        }

        fn depth(&self) -> usize {
            self.stacks.iter().map(|stack| stack.len() - 1).max().unwrap()
        }
    }

    #[test]
    fn fifty_kept_snapshots_are_never_copied() {
        assert_eq!(Model::chain(50, true, 1).written, 0);
    }

    #[test]
    fn a_long_kept_chain_stays_shallow_for_about_one_more_copy_even_if_compaction_lags() {
        for compact_every in [1, 100] {
            let model = Model::chain(300, true, compact_every);
            assert!(model.depth() <= MAX_DEPTH && model.written <= 300 * STEP, "{}", model.written / STEP);
        }
    }

    #[test]
    fn endless_pauses_rewrite_each_byte_a_few_times() {
        let model = Model::chain(2000, false, 1);
        assert!(model.depth() <= 20 && model.written <= 10 * 2000 * STEP, "{}", model.written / STEP);
    }

    #[test]
    fn many_deep_branches_share_the_merge_of_their_trunk() {
        let mut model = Model::chain(MAX_DEPTH, true, 1);
        for _ in 0..100 {
            model.step(Some(MAX_DEPTH - 1), true);
        }
        model.compact();
        assert!(model.depth() <= MAX_DEPTH && model.written == WINDOW as u64 * STEP);
    }
}

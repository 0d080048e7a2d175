//! Draws the lineage.
//!
//! The child with the most descendants continues in its parent's column, below its siblings, which branch off to the
//! right. A branch thus holds at most half of its parent's entries, and a million entries nest at most 20 levels deep.

use std::collections::HashMap;
use std::io;

use aenv_api_types::LineageEntry;
use aenv_cli::table;

pub fn print(lineage: &[LineageEntry]) -> io::Result<()> {
    let mut rows = Vec::new();
    for (lines, entry) in draw(lineage) {
        // An empty row separates the trees, or a root would look like a child of the row above.
        if entry.parent_id.is_none() && !rows.is_empty() {
            rows.push(Default::default());
        }
        let added = entry.added_bytes.map(|count| format!("+{}", table::bytes(count))).unwrap_or_default();
        rows.push([format!("{lines} {}", entry.id), entry.kind.to_string(), added, notes(entry)]);
    }
    table::print(["ID", "KIND", "ADDED", "NOTES"], rows)
}

fn notes(entry: &LineageEntry) -> String {
    let mut notes: Vec<String> = entry.names.iter().flatten().cloned().collect();
    notes.extend(entry.state.map(|state| state.to_string()));
    notes.extend(entry.sandbox_id.iter().map(|sandbox| format!("of {sandbox}")));
    notes.extend((entry.memory == Some(false)).then(|| "disk-only".to_owned()));
    notes.extend((entry.deleted == Some(true)).then(|| "deleted".to_owned()));
    notes.join(", ")
}

/// Returns the entries from top to bottom, each with the lines to its left. In `lineage`, parents must come before
/// their children.
fn draw(lineage: &[LineageEntry]) -> Vec<(String, &LineageEntry)> {
    let (mut indexes, mut roots) = (HashMap::<&str, usize>::new(), Vec::new());
    let mut children = vec![Vec::new(); lineage.len()];
    for (at, entry) in lineage.iter().enumerate() {
        match entry.parent_id.as_deref().and_then(|parent| indexes.get(parent)) {
            Some(&parent) => children[parent].push(at),
            None => roots.push(at),
        }
        indexes.insert(&entry.id, at);
    }
    let mut weights = vec![1; lineage.len()];
    for at in (0..lineage.len()).rev() {
        weights[at] += children[at].iter().map(|&child| weights[child]).sum::<usize>();
    }

    let mut rows = Vec::new();
    // Each pending entry has the lines that pass it on the left, and the line that leads to it.
    let mut pending: Vec<_> = roots.into_iter().rev().map(|root| (root, String::new(), "")).collect();
    while let Some((at, mut passing, leading)) = pending.pop() {
        rows.push((format!("{passing}{leading}*"), &lineage[at]));
        if leading == "├─" {
            passing += "│ ";
        }
        let Some(&trunk) = children[at].iter().max_by_key(|&&child| weights[child]) else { continue };
        // If all siblings are leaves, the last one is drawn as a branch like the others.
        let ends = weights[trunk] == 1 && children[at].len() > 1;
        pending.push((trunk, passing.clone(), if ends { "└─" } else { "" }));
        let branches = children[at].iter().rev().filter(|&&child| child != trunk);
        pending.extend(branches.map(|&child| (child, passing.clone(), "├─")));
    }
    rows
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn entry(id: impl ToString, parent: Option<impl ToString>) -> LineageEntry {
        let parent = parent.map(|parent| parent.to_string());
        serde_json::from_value(json!({"id": id.to_string(), "kind": "snapshot", "parentID": parent})).unwrap()
    }

    /// Returns the width of the drawing of entries 0 to `count`, where 0 is the root.
    fn widest(count: usize, parent: fn(usize) -> usize) -> usize {
        let lineage: Vec<_> = (0..=count).map(|at| entry(at, (at > 0).then(|| parent(at)))).collect();
        let rows = draw(&lineage);
        assert_eq!(rows.len(), lineage.len());
        rows.iter().map(|(lines, _)| lines.chars().count()).max().unwrap()
    }

    #[test]
    fn the_largest_branch_goes_straight_on() {
        let pairs = "t: a:t b:a c:a d:b e:c f:c g:a h:d i:h j:i k:i u: v:u";
        let pairs = pairs.split(' ').map(|pair| pair.split_once(':').unwrap());
        let lineage: Vec<_> = pairs.map(|(id, parent)| entry(id, (!parent.is_empty()).then_some(parent))).collect();
        let rows: Vec<_> = draw(&lineage).iter().map(|(lines, entry)| format!("{lines} {}", entry.id)).collect();
        let expected = "\
* t
* a
├─* c
│ ├─* e
│ └─* f
├─* g
* b
* d
* h
* i
├─* j
└─* k
* u
* v";
        assert_eq!(rows.join("\n"), expected);
    }

    #[test]
    fn long_histories_stay_narrow() {
        assert_eq!(widest(10_000, |at| at - 1), 1);
        // Each step has a dead end, which is made before or after the step that continues.
        assert_eq!(widest(10_000, |at| (at - 1) / 2 * 2), 3);
        assert_eq!(widest(10_000, |at| ((at - 1) / 2 * 2).saturating_sub(1)), 3);
        assert!(widest(10_000, |at| (at - 1) / 2) <= 2 * 13 + 1);
    }

    #[test]
    fn an_entry_without_its_parent_is_still_drawn() {
        assert_eq!(draw(&[entry("a", Some("b")), entry("b", Some("a")), entry("c", Some("c"))]).len(), 3);
    }

    #[test]
    fn notes_say_what_is_special() {
        let snapshot = json!({
            "id": "a", "kind": "snapshot", "names": ["best"], "sandboxID": "s", "memory": false, "deleted": true,
        });
        assert_eq!(notes(&serde_json::from_value(snapshot).unwrap()), "best, of s, disk-only, deleted");
    }
}

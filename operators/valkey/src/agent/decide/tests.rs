//! Decisions that the model in `plan::tests` has no cause for.

use super::*;

const MIB: u64 = 1 << 20;

fn decide_with(node: &Node, free_mib: u64, has_reserve: bool) -> Decision {
    let space = Some(Space { size: 1024 * MIB, free: free_mib * MIB, has_reserve });
    let observed = Observed { now: Duration::ZERO, node, siblings: &BTreeMap::new(), leased_at: None, space };
    decide(&mut AgentState::default(), &observed)
}

#[test]
fn a_volume_stays_full_until_there_is_more_room_than_the_reserve_has_freed() {
    let node = Node::default();
    let is_full = |free_mib, has_reserve| decide_with(&node, free_mib, has_reserve).is_volume_full;
    assert!(!is_full(2, true) && is_full(0, true));
    assert!(is_full(16, false) && !is_full(33, false));
    assert!(decide_with(&Node { has_disk_error: true, ..Node::default() }, 500, true).is_volume_full);
}

#[test]
fn the_append_only_file_is_rewritten_while_the_new_one_still_fits() {
    let mut node = Node { aof_base_size: 400 * MIB, ..Node::default() };
    node.memory.data = 400 * MIB;
    // Valkey itself would wait until the file has 800 MiB, when only 200 MiB are free.
    for (size_mib, action) in [(450, None), (520, Some(Action::Compact)), (700, None)] {
        node.aof_size = size_mib * MIB;
        assert_eq!(decide_with(&node, 1000 - size_mib, true).action, action, "{size_mib}");
    }
}

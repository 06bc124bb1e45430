//! When a volume counts as full, and how it is kept from filling with old log entries.
//!
//! Valkey exits if it cannot save `nodes.conf`, and it must save that file to hand over. So the agent keeps a reserve
//! file on the volume, and deletes it when the volume fills.

use crate::plan::Node;

const MIB: u64 = 1 << 20;
const MAX_RESERVE: u64 = 16 * MIB;

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub size: u64,
    pub free: u64,
    pub has_reserve: bool,
}

impl Space {
    /// The size of the reserve file.
    pub fn reserve(self) -> u64 {
        MAX_RESERVE.min(self.size / 16)
    }

    /// Once the reserve has been deleted, the volume stays full until there is room for twice the reserve.
    pub fn is_exhausted(self) -> bool {
        self.free < if self.has_reserve { MIB.min(self.reserve()) } else { 2 * self.reserve() }
    }

    pub fn is_full(self, node: &Node) -> bool {
        self.is_exhausted() || node.has_disk_error
    }

    /// Valkey rewrites the append-only file when that has doubled, whether or not the new file still fits by then.
    /// This is true once the file has grown by more than the room that a rewrite would leave.
    pub fn needs_compaction(self, node: &Node) -> bool {
        let growth = node.aof_size.saturating_sub(node.aof_base_size);
        let needed = node.memory.data.min(node.aof_size);
        let spare = self.free.checked_sub(needed);
        !node.is_rewriting && spare.is_some_and(|spare| growth > spare.max(MIB))
    }
}

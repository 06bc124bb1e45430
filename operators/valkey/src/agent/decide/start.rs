//! Which identity Valkey starts with.

/// What the agent finds on the volume before it starts Valkey.
#[derive(Clone, Copy, Debug)]
pub struct VolumeContents {
    /// Whether there is an append-only file. A cache has none.
    pub has_data: bool,
    /// Whether `nodes.conf` is there and is whole.
    pub has_nodes_conf: bool,
    /// The same for the agent's copy of that file.
    pub has_nodes_conf_copy: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    /// As the node that it was.
    Resume,
    /// The same, from the agent's copy of `nodes.conf`.
    RestoreNodesConf,
    /// Under a new id. Under its old one, its replicas would copy its empty database.
    NewNode,
    /// With its keys and a new id. Valkey then claims the slots of those keys, so it stays fenced until the operator
    /// has found that no other member has those slots.
    IdentityLost,
}

pub fn decide_start(contents: VolumeContents) -> Start {
    if !contents.has_data {
        Start::NewNode
    } else if contents.has_nodes_conf {
        Start::Resume
    } else if contents.has_nodes_conf_copy {
        Start::RestoreNodesConf
    } else {
        Start::IdentityLost
    }
}

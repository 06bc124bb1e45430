//! The names of the annotations that the SDK keeps on a parent.
//!
//! These are stored in clusters: later releases must go on reading them.

/// One such annotation. Its name is a prefix and the operator's name, since several operators may serve one object.
#[derive(Clone, Copy)]
pub(crate) enum ParentRecord {
    /// The run-time kinds of its children, which no Rust type lists.
    Kinds,
    /// The run-once children that have been created, as a JSON list.
    RanOnce,
    /// The management clusters from which it has applied children to a second cluster.
    ManagementClusters,
    /// Its UID, once it has adopted the children of the previous operator.
    Adopted,
    /// Its UID, once `cleanup` has finished and only children remain to be deleted.
    CleanedUp,
    /// Its UID and the policy that it was deleted with, as `<uid>/<policy>`, if the deletion has had to wait.
    DeletionPolicy,
}

impl ParentRecord {
    const ALL: [Self; 6] = [
        Self::Kinds,
        Self::RanOnce,
        Self::ManagementClusters,
        Self::Adopted,
        Self::CleanedUp,
        Self::DeletionPolicy,
    ];

    fn prefix(self) -> &'static str {
        match self {
            Self::Kinds => "kinds.windvane.dev/",
            Self::RanOnce => "ran-once.windvane.dev/",
            Self::ManagementClusters => "management-clusters.windvane.dev/",
            Self::Adopted => "adopted.windvane.dev/",
            Self::CleanedUp => "cleaned-up.windvane.dev/",
            Self::DeletionPolicy => "deletion-policy.windvane.dev/",
        }
    }

    pub fn annotation(self, operator: &str) -> String {
        format!("{}{operator}", self.prefix())
    }

    /// Whether an annotation of this name is any operator's record.
    pub fn is_one(name: &str) -> bool {
        Self::ALL.iter().any(|record| name.starts_with(record.prefix()))
    }
}

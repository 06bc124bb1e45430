//! What went wrong with a request, in words for whoever runs the operator.

use std::sync::Arc;

use kube::core::Status;

use super::namespaces::RECHECK;
use crate::{Error, Kind};

#[derive(Clone, Debug)]
pub(crate) enum Fault {
    /// The API server answered, and said no.
    Refused(Box<Status>),
    /// The API server does not serve this kind.
    KindMissing(Kind),
    /// Nothing can be created in this namespace, because it is being deleted.
    NamespaceTerminating(Arc<str>),
    /// No answer that could be understood. A write may or may not have happened.
    Unreachable { server: String, cause: String },
}

impl Fault {
    pub fn new(error: kube::Error, kind: &Kind, server: &str) -> Self {
        match error {
            // A missing object or namespace is named in the details; a missing kind is not.
            kube::Error::Api(status)
                if status.code == 404
                    && status.details.as_ref().is_none_or(|details| details.name.is_empty()) =>
            {
                Self::KindMissing(kind.clone())
            }
            // Not the API server's own words, so not ours to repeat in somebody's status.
            kube::Error::Api(status) if status.reason == "Failed to parse error data" => Self::Refused(
                Status::failure(&format!("{server} answered {}", status.code), "")
                    .with_code(status.code)
                    .boxed(),
            ),
            kube::Error::Api(status) => Self::Refused(status),
            error => {
                let causes =
                    std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
                let cause = causes.last().map(ToString::to_string).unwrap_or_default();
                Self::Unreachable { server: server.to_owned(), cause }
            }
        }
    }

    /// The HTTP status of a refusal.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused(status) => Some(status.code),
            _ => None,
        }
    }

    /// Whether it is a refusal that lists a cause of this type.
    pub(super) fn has_cause(&self, reason: &str) -> bool {
        let Self::Refused(status) = self else { return false };
        status.details.iter().flat_map(|details| &details.causes).any(|cause| cause.reason == reason)
    }

    /// Whether a write that met this fault is known not to have happened.
    pub fn is_definite(&self) -> bool {
        matches!(self, Self::KindMissing(_) | Self::NamespaceTerminating(_))
            || self.code().is_some_and(|code| code < 500)
    }

    /// The same for all faults that one mend would clear, so that they are logged once.
    pub fn topic(&self) -> String {
        match self {
            Self::Unreachable { server, .. } => format!("the API server at {server}"),
            _ => self.to_string(),
        }
    }

    pub fn is_missing_kind(&self) -> bool {
        matches!(self, Self::KindMissing(_))
    }
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Refused(status) if status.code == 401 => {
                f.write_str("the API server refuses our credentials")
            }
            Self::Refused(status) => f.write_str(&status.message),
            Self::KindMissing(kind) => {
                let version = &kind.resource().version;
                write!(f, "the CRD {} is not installed, or does not serve {version}", kind.qualified())
            }
            Self::NamespaceTerminating(namespace) => write!(f, "the namespace {namespace} is being deleted"),
            Self::Unreachable { server, cause } => {
                write!(f, "cannot reach the API server at {server}: {cause}")
            }
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match &fault {
            Fault::KindMissing(_) => Error::waiting(fault).with_reason("KindMissing"),
            Fault::NamespaceTerminating(_) => Error::poll(fault, RECHECK).with_reason("NamespaceTerminating"),
            Fault::Unreachable { .. } => Error::failed(fault).with_reason("Unreachable"),
            Fault::Refused(status) => match status.code {
                401 | 403 => Error::failed(fault).with_reason("Forbidden"),
                413 | 422 => Error::invalid(fault).with_reason("Rejected"),
                _ => Error::failed(fault),
            },
        }
    }
}

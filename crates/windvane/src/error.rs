use std::{borrow::Cow, fmt, time::Duration};

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a reconcile stopped early, and so what happens next.
///
/// `?` turns any standard error into a *failure*, with its chain of causes as the message.
///
/// | made by | conditions | runs again |
/// |---|---|---|
/// | `?`, [`Error::failed`] | `Ready=False`, `Reconciling=True` | with backoff, or when an input changes |
/// | [`Error::invalid`] | `Ready=False`, `Stalled=True` | when an input changes |
/// | [`Error::waiting`] | `Ready=False`, `Reconciling=True` | as [`Next::wait`](crate::Next::wait) |
/// | [`Error::poll`], [`Error::stuck`] | the same | after their delay, or when an input changes |
pub struct Error {
    pub(crate) class: Class,
    pub(crate) poll: Option<Duration>,
    /// Whether somebody should hear of it, although it is a wait.
    pub(crate) is_stuck: bool,
    reason: Cow<'static, str>,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Failed,
    /// A failure that only means "decided on an old view": retried soon, and at first quietly.
    Stale,
    Invalid,
    Waiting,
}

impl Error {
    /// Something went wrong that may go right next time.
    pub fn failed(message: impl fmt::Display) -> Self {
        Self::new(Class::Failed, "Failed", message)
    }

    /// The object cannot work as it is written, so trying again would not help.
    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new(Class::Invalid, "Invalid", message)
    }

    /// Nothing is wrong, but the pass cannot go on yet. Unlike `Next::wait`, this travels through `?`.
    pub fn waiting(message: impl fmt::Display) -> Self {
        Self::new(Class::Waiting, "Waiting", message)
    }

    /// As [`waiting`](Self::waiting), for something that no watch can see: look again after `delay`.
    pub fn poll(message: impl fmt::Display, delay: Duration) -> Self {
        Self { poll: Some(delay), ..Self::waiting(message) }
    }

    /// As [`poll`](Self::poll), for trouble that needs somebody's hand: it is also logged, and posted as a `Warning`.
    /// Unlike an [invalid](Self::invalid) object, this one goes on being looked at.
    pub fn stuck(message: impl fmt::Display, delay: Duration) -> Self {
        Self { is_stuck: true, ..Self::poll(message, delay).with_reason("Stuck") }
    }

    pub(crate) fn stale(what: impl fmt::Display) -> Self {
        Self::new(Class::Stale, "Outdated", format_args!("{what} changed during the reconcile"))
    }

    fn new(class: Class, reason: &'static str, message: impl fmt::Display) -> Self {
        Self { class, poll: None, is_stuck: false, reason: reason.into(), message: format!("{message:#}") }
    }

    /// Sets the `reason` of the conditions: one word in upper camel case.
    #[must_use]
    pub fn with_reason(self, reason: impl Into<Cow<'static, str>>) -> Self {
        Self { reason: reason.into(), ..self }
    }

    /// Puts what was being done in front of the message.
    #[must_use]
    pub fn context(self, doing: impl fmt::Display) -> Self {
        Self { message: format!("{doing}: {}", self.message), ..self }
    }

    /// Makes it a wait that ends after `delay`, with the same reason and message. For an object that must go on
    /// being looked at, where a failure's backoff would grow to minutes.
    #[must_use]
    pub fn retry_after(self, delay: Duration) -> Self {
        Self { class: Class::Waiting, poll: Some(delay), ..self }
    }

    /// Whether trying again would not help, whatever its reason.
    pub fn is_invalid(&self) -> bool {
        self.class == Class::Invalid
    }

    /// Whether nothing is wrong, whatever its reason.
    pub fn is_waiting(&self) -> bool {
        self.class == Class::Waiting
    }

    /// Whether the pass has acted on an old view of an object, and will start over. Pass such an error on.
    pub fn is_outdated(&self) -> bool {
        self.class == Class::Stale
    }

    /// The `reason` of the conditions. `docs/reconciling.md` lists those that the SDK gives.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        Self::failed(chain(&error))
    }
}

impl From<Error> for Box<dyn std::error::Error + Send + Sync> {
    fn from(error: Error) -> Self {
        error.message.into()
    }
}

impl From<Error> for Box<dyn std::error::Error> {
    fn from(error: Error) -> Self {
        error.message.into()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.reason, self.message)
    }
}

/// An error and its causes on one line, without those that an outer message already quotes.
fn chain(error: &dyn std::error::Error) -> String {
    let mut message = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !message.contains(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    message
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, thiserror::Error)]
    enum Outer {
        #[error("cannot save")]
        Silent(#[source] std::io::Error),
        #[error("cannot save ({0})")]
        Quoting(#[source] std::io::Error),
    }

    #[test]
    fn a_reason_does_not_change_what_an_error_is() {
        let invalid = Error::invalid("no").with_reason("Refused");
        assert!(invalid.is_invalid() && !invalid.is_waiting());
        let again = invalid.retry_after(Duration::from_secs(1));
        assert!(again.is_waiting() && again.reason() == "Refused");
    }

    #[test]
    fn a_cause_is_named_exactly_once() {
        let cause = || std::io::Error::other("disk full");
        assert_eq!(Error::from(Outer::Silent(cause())).to_string(), "cannot save: disk full");
        assert_eq!(Error::from(Outer::Quoting(cause())).to_string(), "cannot save (disk full)");
    }
}

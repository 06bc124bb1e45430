//! Where images come from and go to, with no Docker.
//!
//! ```text
//! a static program ──operator_image──┐            ┌──▶ registry::push
//! a recipe ──────────stand_in────────┼──▶ Image ──┤
//! a registry ────────registry::pull──┘            └──▶ an archive, which a lab loads
//! ```
//!
//! It reaches the network, so only the `windvane` command links it.

mod operator;
mod platform;
pub mod registry;
mod stand_in;

pub use operator::operator_image;
pub use platform::Platform;
pub use stand_in::stand_in;

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an image could not be made, pushed or pulled.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Files could not be read or packed.
    #[error(transparent)]
    Lab(#[from] windvane_lab::Error),
    /// A stand-in's packages could not be had.
    #[error(transparent)]
    Conda(#[from] windvane_conda::Error),
    /// A scratch file or a program failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// A registry could not be reached, or refused.
    #[error(transparent)]
    Registry(#[from] oci_client::errors::OciDistributionError),
    /// Something given, or something on this machine, won't do. The message says what to change.
    #[error("{0}")]
    Unfit(String),
}

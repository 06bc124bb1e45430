//! The kinds of Windvane's operator of database copies, for programs that make or read them.
//!
//! ```text
//! DataImage ──▶ DataContainer ──save──▶ DataRevision ──graduate──▶ DataImage
//!                     ▲                      │
//!                     └───────DataReset──────┘          all of them in a DataPool
//! ```

mod container;
mod image;
mod pool;
mod record;
mod revision;
pub mod tunnel;

pub use container::*;
pub use image::*;
pub use pool::*;
pub use record::*;
pub use revision::*;
pub use windvane_stateful::status::{Phase, Reference};

const SIZE: &str = r"^[0-9]+(\.[0-9]+)?([MGT]i?)$";
const NAME: &str = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$";

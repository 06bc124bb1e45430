//! Telling the user what is taking the time. All of it goes to standard error.

use std::time::Duration;

use anyhow::Result;
use indicatif::ProgressBar;
use windvane_lab::{Programs, Toolset};

/// Does blocking work under a spinner, or after a plain line where there is no terminal.
pub(crate) fn during<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let spinner = ProgressBar::new_spinner().with_message(what.to_owned());
    if spinner.is_hidden() {
        eprintln!("{what}");
    }
    spinner.enable_steady_tick(Duration::from_millis(100));
    let result = tokio::task::block_in_place(work);
    spinner.finish_and_clear();
    result
}

/// Finds a toolset's programs, or downloads them with a progress bar.
pub(crate) async fn programs(toolset: Toolset) -> Result<Programs> {
    if Programs::find(toolset)?.is_none() {
        eprintln!(
            "Installing {toolset} {} from conda-forge into {}",
            toolset.version(),
            toolset.prefix()?.display()
        );
    }
    Ok(windvane_conda::ensure(toolset).await?)
}

//! Logs as text or JSON, with the running pass's secrets masked.

use std::io::{self, Write};

use tracing::Dispatch;
use tracing_subscriber::{EnvFilter, fmt::MakeWriter};

use super::settings::{LogFormat, Settings};
use crate::{Error, Result, redact};

/// kube logs each failed attempt, where we log the problem once, and may quote a response's body.
const QUIET: &str = "kube_client=off";

pub(super) fn dispatch<W>(settings: &Settings, writer: W, colour: bool) -> Result<Dispatch>
where
    W: for<'a> MakeWriter<'a> + Send + Sync + 'static,
{
    let filter = EnvFilter::try_new(format!("{QUIET},{}", settings.log))
        .map_err(|error| Error::invalid(format_args!("--log {:?}: {error}", settings.log)))?;
    let builder =
        tracing_subscriber::fmt().with_env_filter(filter).with_writer(Masking(writer)).with_target(false);
    Ok(match settings.log_format {
        LogFormat::Text => builder.with_ansi(colour).into(),
        LogFormat::Json => builder.json().flatten_event(true).with_span_list(false).into(),
    })
}

struct Masking<W>(W);

impl<'a, W: MakeWriter<'a>> MakeWriter<'a> for Masking<W> {
    type Writer = Masking<W::Writer>;

    fn make_writer(&'a self) -> Self::Writer {
        Masking(self.0.make_writer())
    }
}

/// The formatter writes each event in one call, so no secret is split between two.
impl<W: Write> Write for Masking<W> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let masked = redact::CURRENT.try_with(|secrets| secrets.scrub(&String::from_utf8_lossy(line)));
        self.0.write_all(masked.as_ref().map_or(line, String::as_bytes)).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

//! Reading manifests and values, as people save them.

use std::{
    fs::{self, File},
    io::Read,
    path::Path,
};

use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, Spanned};

use super::Install;
use crate::{Error, Result};

const MAX_BYTES: u64 = 32 << 20;
/// serde_json has the same.
const MAX_DEPTH: usize = 128;

/// A file of values, as the chart's `values.yaml`.
pub fn read_values(file: &Path) -> Result<Install> {
    let read = || Install::from_yaml(&text(File::open(file)?)?);
    read().map_err(|error| error.context(file.display()))
}

/// The objects in a YAML or JSON file, or in those of a folder by name, as `kubectl apply -f` has it.
pub fn read_manifests(path: &Path) -> Result<Vec<Value>> {
    let mut files = vec![path.to_owned()];
    if path.is_dir() {
        files = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
        files.retain(|file| {
            file.extension().is_some_and(|end| ["yaml", "yml", "json"].iter().any(|known| end == *known))
        });
        files.sort();
    }
    let mut objects = Vec::new();
    for file in files {
        let read = || read_documents(&file.to_string_lossy(), File::open(&file)?);
        for (_, document) in read().map_err(|error| error.context(file.display()))? {
            match &document["items"] {
                Value::Array(items) if document["kind"] == "List" => objects.extend(items.iter().cloned()),
                _ => objects.extend(Some(document).filter(|document| !document.is_null())),
            }
        }
    }
    Ok(objects)
}

/// JSON if the name says so, and otherwise YAML, whose documents come with their first lines.
pub fn read_documents(name: &str, stream: impl Read) -> Result<Vec<(Option<u64>, Value)>> {
    let text = text(stream)?;
    if name.to_lowercase().ends_with(".json") {
        let documents = serde_json::Deserializer::from_str(&text).into_iter();
        return documents.map(|document| Ok((None, document.map_err(Error::invalid)?))).collect();
    }
    let options = serde_saphyr::options! {
        // As kubectl has it.
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH, max_documents: 100_000, max_nodes: 4_000_000, max_events: 8_000_000,
        },
    };
    let documents: Vec<Spanned<Value>> =
        serde_saphyr::from_multiple_with_options(&text, options).map_err(Error::invalid)?;
    Ok(documents.into_iter().map(|document| (Some(document.referenced.line()), document.value)).collect())
}

fn text(stream: impl Read) -> Result<String> {
    let (mut bytes, mut text) = (Vec::new(), String::new());
    if stream.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(Error::invalid(format_args!("it is larger than {} MiB", MAX_BYTES >> 20)));
    }
    encoding_rs_io::DecodeReaderBytesBuilder::new()
        .strip_bom(true)
        .build(&bytes[..])
        .read_to_string(&mut text)?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_powershell_has_saved_reads_as_the_same() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let saved = "\u{feff}image: wært\r\n".encode_utf16().flat_map(u16::to_le_bytes);
        fs::write(&file, Vec::from_iter(saved)).unwrap();
        assert_eq!(read_values(file.path()).unwrap().image, "wært");
        assert_eq!(read_manifests(file.path()).unwrap(), [serde_json::json!({"image": "wært"})]);
    }
}

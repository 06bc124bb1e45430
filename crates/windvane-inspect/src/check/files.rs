//! Reading an operator from files.

use std::{fs::File, io::Read, path::Path};

use windvane::{__private::read_documents, Error, Result, serde_json::Value};

use super::subject::{Form, Object, Subject};

const MAX_FILES: usize = 5000;

impl Subject {
    /// Adds a YAML or JSON file, or all those in a folder and below it.
    pub fn add_path(&mut self, path: &Path) -> Result<()> {
        self.add_shown_as(path, path)
    }

    /// Adds what `helm template --output-dir` has made of a chart. Findings name the chart's own files.
    pub fn add_rendered(&mut self, rendered: &Path, chart: &Path) -> Result<()> {
        let before = self.objects.len();
        self.add_shown_as(rendered, chart)?;
        self.objects[before..].iter_mut().for_each(|object| object.line = None);
        (self.form, self.chart) = (Form::Chart, chart.display().to_string());
        Ok(())
    }

    /// Adds YAML or JSON, such as from standard input.
    pub fn add_stream(&mut self, name: &str, stream: impl Read) -> Result<()> {
        for (line, document) in read_documents(name, stream).map_err(|error| error.context(name))? {
            if document["annotations"]["operators.operatorframework.io.bundle.mediatype.v1"].is_string() {
                (self.form, self.bundle_annotations) = (Form::Bundle, document["annotations"].clone());
            }
            self.add(document, name, line);
        }
        Ok(())
    }

    fn add_shown_as(&mut self, root: &Path, shown: &Path) -> Result<()> {
        let is_hidden = |entry: &walkdir::DirEntry| {
            entry.depth() > 0 && entry.file_name().to_string_lossy().starts_with('.')
        };
        let mut files = Vec::new();
        for entry in
            walkdir::WalkDir::new(root).sort_by_file_name().into_iter().filter_entry(|it| !is_hidden(it))
        {
            let entry = entry.map_err(Error::invalid)?;
            let ending = entry.path().extension().unwrap_or_default().to_ascii_lowercase();
            if !entry.path().is_dir()
                && (entry.depth() == 0 || ["yaml", "yml", "json"].iter().any(|it| ending == *it))
            {
                files.push(entry.into_path());
            }
            if files.len() > MAX_FILES {
                return Err(Error::invalid(format_args!(
                    "{} has more than {MAX_FILES} manifests",
                    root.display()
                )));
            }
        }
        for file in files {
            let inner = file.strip_prefix(root).ok().filter(|inner| !inner.as_os_str().is_empty());
            let name = inner.map_or(shown.to_owned(), |inner| shown.join(inner)).display().to_string();
            self.add_stream(&name, File::open(&file).map_err(|error| Error::invalid(error).context(&name))?)?;
        }
        Ok(())
    }

    fn add(&mut self, mut value: Value, file: &str, line: Option<u64>) {
        let listed = value["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).map(Value::from);
        if let Some(kind) = listed.filter(|_| value["items"].is_array()) {
            value = value["items"].take();
            // The API server leaves out the kind of a typed list's items.
            for item in value.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
                item.entry("kind").or_insert(kind.clone());
            }
        }
        match value {
            Value::Array(items) => items.into_iter().for_each(|item| self.add(item, file, line)),
            value if value["kind"].is_string() => {
                if value["kind"] == "ClusterServiceVersion" {
                    self.form = Form::Bundle;
                }
                self.objects.push(Object { value, file: Some(file.into()), line });
            }
            _ => {}
        }
    }
}

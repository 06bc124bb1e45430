//! Samples of what releases have stored, in each crate's `tests/stored/<version>/`. None is ever changed.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use windvane::{
    futures::TryStreamExt,
    serde::{Serialize, de::DeserializeOwned},
    serde_json::{self, Value, json},
};
use windvane_stateful::object_store::{ObjectStore, ObjectStoreExt};

use crate::{Inside, Lab};

/// Cargo runs a test in its crate's folder.
const FOLDER: &str = "tests/stored";

/// The folder of each release that has a sample.
pub fn releases() -> Vec<PathBuf> {
    let all = Vec::from_iter(fs::read_dir(FOLDER).unwrap().map(|entry| entry.unwrap().path()));
    assert!(!all.is_empty(), "{FOLDER} is empty");
    all
}

/// With `WINDVANE_RECORD` set, a new folder for this version, unless it has one.
pub fn to_record() -> Option<PathBuf> {
    let folder = Path::new(FOLDER).join(env!("CARGO_PKG_VERSION"));
    (env::var_os("WINDVANE_RECORD").is_some() && !folder.exists())
        .then_some(folder)
        .inspect(|it| fs::create_dir_all(it).unwrap())
}

/// A file of JSON.
pub fn read(file: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

/// Decodes it, and asserts that encoding it again would lose nothing.
pub fn decode_whole<T: DeserializeOwned + Serialize>(stored: &Value) -> T {
    let decoded = T::deserialize(stored).unwrap_or_else(|error| panic!("{error}: {stored}"));
    assert_within(stored, &json!(decoded), "");
    decoded
}

/// Asserts that `now` has all that `stored` has. It may have gained fields.
pub fn assert_within(stored: &Value, now: &Value, path: &str) {
    match stored {
        Value::Object(fields) => {
            fields
                .iter()
                .for_each(|(name, field)| assert_within(field, &now[name], &format!("{path}.{name}")));
        }
        Value::Array(items) => {
            assert_eq!(items.len(), now.as_array().map_or(0, Vec::len), "{path}");
            items
                .iter()
                .enumerate()
                .for_each(|(at, item)| assert_within(item, &now[at], &format!("{path}[{at}]")));
        }
        value => assert_eq!(value, now, "{path}"),
    }
}

impl Lab {
    /// Copies what [the bucket](Self::s3) has below `prefix` to a folder.
    pub async fn download(&self, prefix: &str, folder: &Path) {
        let ((_, bucket), prefix, folder) = (self.bucket().await, prefix.to_owned(), folder.to_owned());
        let copy = async move {
            let files: Vec<_> = bucket.list(Some(&prefix.as_str().into())).try_collect().await.unwrap();
            for file in files {
                let path = folder.join(&file.location.as_ref()[prefix.len() + 1..]);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, bucket.get(&file.location).await.unwrap().bytes().await.unwrap()).unwrap();
            }
        };
        Inside::new(self).spawn(copy).await.unwrap();
    }

    /// Copies every release's sample to [the bucket](Self::s3), under the same paths as here.
    pub async fn upload_samples(&self) {
        let (_, bucket) = self.bucket().await;
        let copy = async move {
            for file in walkdir::WalkDir::new(FOLDER)
                .into_iter()
                .map(|entry| entry.unwrap().into_path())
                .filter(|path| path.is_file())
            {
                bucket.put(&file.to_str().unwrap().into(), fs::read(&file).unwrap().into()).await.unwrap();
            }
        };
        Inside::new(self).spawn(copy).await.unwrap();
    }
}

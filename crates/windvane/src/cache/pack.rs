//! Text that takes a fraction of its size, by saying only how it differs from another object's.
//!
//! The objects of one kind that an operator holds are much alike, down to their `managedFields`.

use std::{borrow::Cow, collections::HashMap, sync::Arc};

use lz4_flex::block::{compress_with_dict, decompress_with_dict};
use parking_lot::Mutex;

use crate::Kind;

pub(super) struct Packed {
    exemplar: Arc<str>,
    /// LZ4 with the exemplar as its dictionary, or empty if the text is the exemplar.
    difference: Box<[u8]>,
    length: usize,
}

/// For each kind, the text that new objects are packed against.
#[derive(Clone, Default)]
pub(crate) struct Exemplars(Arc<Mutex<HashMap<Kind, Arc<str>>>>);

impl Exemplars {
    /// A text that is unlike the exemplar takes its place. So an old exemplar lives only as long as
    /// the objects that gain by it.
    pub(super) fn pack(&self, kind: &Kind, text: String) -> Packed {
        let length = text.len();
        // A large one would be slow to compare with, and might outlive its object for a small one's sake.
        let exemplar = self.0.lock().get(kind).filter(|exemplar| exemplar.len() <= 2 * length).cloned();
        if let Some(exemplar) = exemplar {
            let difference = compress_with_dict(text.as_bytes(), exemplar.as_bytes());
            if difference.len() <= length / 3 {
                // A copy, since shrinking the compressor's buffer in place would leave holes in the heap.
                return Packed { exemplar, difference: difference[..].into(), length };
            }
        }
        let plain = Packed::plain(text);
        self.0.lock().insert(kind.clone(), plain.exemplar.clone());
        plain
    }
}

impl Packed {
    pub fn plain(text: String) -> Self {
        Self { length: text.len(), exemplar: text.into(), difference: Box::default() }
    }

    pub fn text(&self) -> Cow<'_, str> {
        if self.difference.is_empty() {
            return Cow::Borrowed(&self.exemplar);
        }
        let bytes = decompress_with_dict(&self.difference, self.length, self.exemplar.as_bytes());
        Cow::Owned(String::from_utf8(bytes.expect("we packed it")).expect("it was text"))
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn any_texts_come_back_as_they_were(stem in "\\PC{0,300}", ends in prop::collection::vec("\\PC{0,60}", 1..8), times in 0..400usize) {
            let (exemplars, kind) = (Exemplars::default(), Kind::of::<ConfigMap>());
            let texts = Vec::from_iter(ends.iter().map(|end| stem.repeat(times) + end));
            let packed = Vec::from_iter(texts.iter().map(|text| exemplars.pack(&kind, text.clone())));
            prop_assert!(packed.iter().map(Packed::text).eq(texts.iter().map(String::as_str)));
        }
    }

    #[test]
    fn a_like_text_takes_little_room() {
        let (exemplars, kind) = (Exemplars::default(), Kind::of::<ConfigMap>());
        let text = |name: &str| format!("{name}{}", (0..300).map(|n| n.to_string()).collect::<String>());
        let sizes = ["one", "two"].map(|name| exemplars.pack(&kind, text(name)).difference.len());
        assert!(sizes[0] == 0 && (1..40).contains(&sizes[1]), "{sizes:?}");
    }
}

//! From words to ids.
//!
//! A word that is not in the cache is cut wherever no merge can reach across. The pieces recur
//! far more often than whole runs of Chinese or Russian do, so they have a cache of their own.

use std::sync::Arc;

use super::alphabet::char_of;
use super::merge::Merger;
use super::table::MergeTable;
use crate::cache::{Word, WordCache};
use crate::error::{Result, require};
use crate::spec::{Spec, Vocab};

pub struct ByteModel {
    table: MergeTable,
    /// Under `ignore_merges`, a word that is in here is one token whatever the merges say.
    whole_words: Option<Arc<Vocab>>,
}

#[derive(Default)]
pub struct Scratch {
    /// The words that wait to be encoded.
    pub words: Vec<Word>,
    word_cache: WordCache<{ 1 << 18 }>,
    pieces: Vec<Word>,
    piece_cache: WordCache<{ 1 << 16 }>,
    merger: Merger,
}

impl ByteModel {
    pub fn new(spec: &Spec, vocab: &Arc<Vocab>) -> Result<Self> {
        require(spec.is_bpe(), "its model is not BPE")?;
        for name in ["dropout", "continuing_subword_prefix", "end_of_word_suffix"] {
            require(!spec.sets(name), &format!("it sets `{name}`"))?;
        }
        let table = MergeTable::new(spec, vocab)?;
        let whole_words = spec.sets("ignore_merges").then(|| Arc::clone(vocab));
        Ok(Self { table, whole_words })
    }

    /// Appends the ids of the waiting words, which are stretches of `text`.
    #[inline(never)]
    pub fn flush(&self, text: &str, scratch: &mut Scratch, out: &mut Vec<u32>) -> Result<()> {
        let text = text.as_bytes();
        let Scratch {
            words,
            word_cache,
            pieces,
            piece_cache,
            merger,
        } = scratch;
        word_cache.encode(text, words, out, |span, out| {
            let word = &text[span.clone()];
            if let Some(id) = self.whole_word(word) {
                out.push(id);
                return Ok(());
            }
            self.table.cut(text, span, pieces);
            if pieces.len() == 1 {
                merger.merge(&self.table, word, out);
                return Ok(());
            }
            piece_cache.encode(text, pieces, out, |span, out| {
                merger.merge(&self.table, &text[span], out);
                Ok(())
            })
        })?;
        words.clear();
        Ok(())
    }

    fn whole_word(&self, word: &[u8]) -> Option<u32> {
        let vocab = self.whole_words.as_ref()?;
        let spelled: String = word.iter().map(|&byte| char_of(byte)).collect();
        vocab.ids.get(spelled.as_str()).copied()
    }
}

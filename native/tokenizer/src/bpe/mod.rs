//! Our own engine for byte-level BPE, used only where a tokenizer matches it exactly.
//!
//! A text is split into words without a regex. A word that is not in the cache is cut wherever
//! no merge can reach across, and only the pieces that a second cache lacks are merged.

mod alphabet;
mod merge;
mod pairs;
mod pattern;
mod scan;
mod table;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use unicode_normalization_alignments::UnicodeNormalization;

use crate::added::{Matcher, Segment};
use crate::cache::{Word, WordCache};
use crate::chars;
use crate::error::{Result, require};
use crate::spec::{Spec, Vocab, kind};
use merge::Merger;
use pattern::Pattern;
use table::MergeTable;

pub struct ByteBpe {
    nfc: bool,
    prefix_space: bool,
    pattern: Pattern,
    table: MergeTable,
    /// Under `ignore_merges`, a word that is in here is one token whatever the merges say.
    whole_words: Option<Arc<Vocab>>,
}

#[derive(Default)]
pub struct Scratch {
    words: Vec<Word>,
    word_cache: WordCache<{ 1 << 18 }>,
    pieces: Vec<Word>,
    piece_cache: WordCache<{ 1 << 16 }>,
    merger: Merger,
}

impl ByteBpe {
    pub fn new(spec: &Spec, vocab: &Arc<Vocab>) -> Result<Self> {
        require(spec.is_bpe(), "its model is not BPE")?;
        let (pattern, prefix_space) = Pattern::recognize(&spec.pre_tokenizers())?;
        let normalizers = spec.normalizers();
        require(
            normalizers.iter().all(|step| kind(step) == "NFC"),
            "it has a normalizer other than NFC",
        )?;
        for name in ["dropout", "continuing_subword_prefix", "end_of_word_suffix"] {
            let value = spec.option(name);
            let is_unset = value.is_null() || value == "" || value == 0.0;
            require(is_unset, &format!("it sets `{name}`"))?;
        }
        let table = MergeTable::new(spec, vocab)?;
        let drops_unknown =
            spec.option("unk_token").is_null() && spec.option("byte_fallback") != true;
        require(
            table.has_all_bytes() || drops_unknown,
            "it has stand-ins for bytes that its vocabulary lacks",
        )?;
        Ok(Self {
            nfc: !normalizers.is_empty(),
            prefix_space,
            pattern,
            table,
            whole_words: (spec.option("ignore_merges") == true).then(|| Arc::clone(vocab)),
        })
    }

    /// Encodes a stretch between raw added tokens.
    pub fn encode(
        &self,
        text: &str,
        added: &Matcher,
        parse_special: bool,
        scratch: &mut Scratch,
        out: &mut Vec<u32>,
    ) -> Result<()> {
        let text = &*self.normalize(text);
        scratch.words.clear();
        added.split(text, parse_special, |segment| match segment {
            Segment::Token(id) => {
                scratch.words.push(Word::token(id));
                Ok(())
            }
            Segment::Text(span) if self.prefix_space && !text[span.clone()].starts_with(' ') => {
                self.flush(text, scratch, out)?;
                let spaced = format!(" {}", &text[span]);
                self.queue(&spaced, 0..spaced.len(), scratch, out)?;
                self.flush(&spaced, scratch, out)
            }
            Segment::Text(span) => self.queue(text, span, scratch, out),
        })?;
        self.flush(text, scratch, out)
    }

    fn normalize<'a>(&self, text: &'a str) -> Cow<'a, str> {
        match self.nfc && chars::any_has(text, chars::NOT_NFC) {
            true => text.nfc().map(|(c, _)| c).collect(),
            false => text.into(),
        }
    }

    /// Queues the words of `text[span]`, and encodes them whenever the queue grows long.
    #[inline]
    fn queue(
        &self,
        text: &str,
        mut span: Range<usize>,
        scratch: &mut Scratch,
        out: &mut Vec<u32>,
    ) -> Result<()> {
        while !span.is_empty() {
            span.start = self.pattern.split_some(text, &span, &mut scratch.words);
            if scratch.words.len() >= 1024 {
                self.flush(text, scratch, out)?;
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn flush(&self, text: &str, scratch: &mut Scratch, out: &mut Vec<u32>) -> Result<()> {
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
        let spelled: String = word.iter().map(|&byte| alphabet::char_of(byte)).collect();
        vocab.ids.get(spelled.as_str()).copied()
    }
}

//! Our own engine for byte-level BPE, used only where a tokenizer matches it exactly.

mod alphabet;
mod lanes;
mod merge;
mod model;
mod pairs;
mod pattern;
mod scan;
mod table;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use unicode_normalization_alignments::UnicodeNormalization;

use crate::added::{Matcher, Segment};
use crate::cache::{BATCH, Word};
use crate::chars;
use crate::cpu::at_full_speed;
use crate::error::{Result, require};
use crate::spec::{Spec, Vocab, kind};
pub use model::{ByteModel, Scratch};
use pattern::Pattern;

pub struct ByteBpe {
    nfc: bool,
    prefix_space: bool,
    pattern: Pattern,
    model: ByteModel,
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
        Ok(Self {
            nfc: !normalizers.is_empty(),
            prefix_space,
            pattern,
            model: ByteModel::new(spec, vocab)?,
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
                self.model.flush(text, scratch, out)?;
                let spaced = format!(" {}", &text[span]);
                self.queue(&spaced, 0..spaced.len(), scratch, out)?;
                self.model.flush(&spaced, scratch, out)
            }
            Segment::Text(span) => self.queue(text, span, scratch, out),
        })?;
        self.model.flush(text, scratch, out)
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
            let words = &mut scratch.words;
            at_full_speed(
                #[inline(always)]
                || {
                    while !span.is_empty() && words.len() < BATCH {
                        span.start = self.pattern.split_some(text, &span, words);
                    }
                },
            );
            if words.len() >= BATCH {
                self.model.flush(text, scratch, out)?;
            }
        }
        Ok(())
    }
}

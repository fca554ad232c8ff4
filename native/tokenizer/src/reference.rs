//! The `tokenizers` 0.23 engine: slow, but it defines the right ids and accepts everything.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tokenizers::{AddedVocabulary, Encoding, Model, OffsetType, PreTokenizer};

use crate::error::{Error, Result, as_text};

pub struct Reference {
    tokenizer: tokenizers::Tokenizer,
    /// The added tokens, set to leave the special ones as text.
    without_special: AddedVocabulary,
}

/// Rows of ids, and for each id the characters of its text that it stands for.
#[derive(Debug, Default)]
pub struct Spans {
    pub ids: Vec<u32>,
    pub offsets: Vec<i64>,
    pub starts: Vec<i64>,
    pub ends: Vec<i64>,
}

impl Reference {
    pub fn new(json: &str) -> Result<Self> {
        let tokenizer: tokenizers::Tokenizer = guarded(|| json.parse()).map_err(Error::invalid)?;
        let mut without_special = tokenizer.get_added_vocabulary().clone();
        without_special.set_encode_special_tokens(true);
        Ok(Self {
            tokenizer,
            without_special,
        })
    }

    pub fn encode(&self, text: &str, parse_special: bool, out: &mut Vec<u32>) -> Result<()> {
        out.extend(self.run(text, parse_special, OffsetType::None)?.get_ids());
        Ok(())
    }

    pub fn spans(&self, texts: &[&[u8]], parse_special: bool) -> Result<Spans> {
        let mut spans = Spans::default();
        spans.offsets.push(0);
        for (index, text) in texts.iter().enumerate() {
            let encoding = as_text(text)
                .and_then(|text| self.run(text, parse_special, OffsetType::Char))
                .map_err(|error| error.in_text(index))?;
            spans.ids.extend(encoding.get_ids());
            spans.offsets.push(spans.ids.len() as i64);
            for &(start, end) in encoding.get_offsets() {
                spans.starts.push(start as i64);
                spans.ends.push(end as i64);
            }
        }
        Ok(spans)
    }

    pub fn decode(&self, ids: &[u32], skip_special: bool) -> Result<String> {
        guarded(|| self.tokenizer.decode(ids, skip_special)).map_err(Error::engine)
    }

    /// The pipeline without its truncation, post-processor and padding.
    fn run(&self, text: &str, parse_special: bool, offsets: OffsetType) -> Result<Encoding> {
        let added = match parse_special {
            true => self.tokenizer.get_added_vocabulary(),
            false => &self.without_special,
        };
        let encoding = guarded(|| {
            let mut words = added.extract_and_normalize(self.tokenizer.get_normalizer(), text);
            if let Some(pre_tokenizer) = self.tokenizer.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut words)?;
            }
            words.tokenize(|word| self.tokenizer.get_model().tokenize(word.get()))?;
            words.into_encoding(None, 0, offsets)
        });
        encoding.map_err(Error::engine)
    }
}

/// Hugging Face's engines panic on some faulty files; this makes that an error.
pub fn guarded<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|panic| {
        let literal = panic.downcast_ref::<&str>().copied();
        let message = literal.or(panic.downcast_ref::<String>().map(String::as_str));
        Err(message.unwrap_or("the engine panicked").into())
    })
}

//! The merges of a byte-level vocabulary, laid out for lookup.

use std::borrow::Cow;
use std::ops::Range;

use serde::Deserialize;

use super::alphabet::{byte_of, char_of};
use super::pairs::{NO_MERGE, PairRanks};
use crate::cache::Word;
use crate::error::{Error, Result, require};
use crate::spec::{Spec, Vocab};

pub struct MergeTable {
    pub byte_ids: [Option<u32>; 256],
    pub pairs: PairRanks,
    /// By rank, the id that the merge makes; then one spare entry.
    pub merged: Vec<u32>,
    /// By id, the length of the token in bytes.
    pub lengths: Vec<u32>,
    /// Whether any merge joins a token that ends in one byte to a token that starts with another.
    joins: Box<[[bool; 256]; 256]>,
}

/// A string that is borrowed from the JSON unless it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl MergeTable {
    pub fn new(spec: &Spec, vocab: &Vocab) -> Result<Self> {
        if let Ok(pairs) = spec.table::<Vec<(Text, Text)>>("merges") {
            return Self::build(spec, vocab, pairs.iter().map(|(a, b)| Ok((&*a.0, &*b.0))));
        }
        let lines: Vec<Text> = spec.table("merges")?;
        let lines = lines.iter().filter(|line| !line.0.starts_with("#version"));
        let pairs = lines.map(|Text(line)| {
            (line.split_once(' '))
                .ok_or_else(|| Error::Invalid(format!("the merge {line:?} is not two tokens")))
        });
        Self::build(spec, vocab, pairs)
    }

    fn build<'a>(
        spec: &Spec,
        vocab: &Vocab,
        merges: impl Iterator<Item = Result<(&'a str, &'a str)>>,
    ) -> Result<Self> {
        let mut lengths = token_lengths(vocab)?;
        let (mut pairs, mut merged, mut joined) = (vec![], vec![], String::new());
        let mut joins = Box::new([[false; 256]; 256]);
        for merge in merges {
            let (left, right) = merge?;
            let id_of = |token: &str| {
                vocab.ids.get(token).copied().ok_or_else(|| {
                    let merge = (left, right);
                    Error::Invalid(format!("the merge {merge:?} needs the token {token:?}"))
                })
            };
            joined.clear();
            joined.extend([left, right]);
            pairs.push((id_of(left)?, id_of(right)?));
            merged.push(id_of(&joined)?);
            let last = left.chars().next_back().and_then(byte_of);
            if let Some((last, first)) = last.zip(right.chars().next().and_then(byte_of)) {
                joins[usize::from(last)][usize::from(first)] = true;
            }
        }
        require(pairs.len() < NO_MERGE as usize, "it has too many merges")?;
        let mut byte_ids: [_; 256] = std::array::from_fn(|byte| {
            let spelled = char_of(byte as u8).to_string();
            vocab.ids.get(spelled.as_str()).copied()
        });
        let in_utf8 = (0..0xC0).chain(0xC2..0xF5);
        let missing = Vec::from_iter(in_utf8.filter(|&byte| byte_ids[byte].is_none()));
        if !missing.is_empty() {
            match stand_in(spec, vocab)? {
                Some(unk) => {
                    let takes_part = pairs.iter().any(|pair| pair.0 == unk || pair.1 == unk);
                    require(
                        !takes_part && !merged.contains(&unk),
                        "its unknown token merges",
                    )?;
                    lengths[unk as usize] = 1;
                    missing.iter().for_each(|&byte| byte_ids[byte] = Some(unk));
                }
                // A byte that is dropped lets its neighbours meet.
                None => {
                    for byte in missing {
                        joins[byte] = [true; 256];
                        joins.iter_mut().for_each(|row| row[byte] = true);
                    }
                }
            }
        }
        merged.push(0);
        Ok(Self {
            byte_ids,
            pairs: PairRanks::new(&pairs),
            merged,
            lengths,
            joins,
        })
    }

    /// Cuts a word into pieces that can be merged one by one, because no merge joins them.
    #[inline]
    pub fn cut(&self, text: &[u8], word: Range<usize>, pieces: &mut Vec<Word>) {
        pieces.clear();
        let mut start = word.start;
        for block in (word.start..word.end - 1).step_by(64) {
            let pairs = text[block..word.end.min(block + 65)].windows(2);
            let mut cuts = pairs.enumerate().fold(0_u64, |cuts, (index, pair)| {
                let joins = self.joins[usize::from(pair[0])][usize::from(pair[1])];
                cuts | u64::from(!joins) << index
            });
            while cuts != 0 {
                let end = block + 1 + cuts.trailing_zeros() as usize;
                pieces.push(Word::new(start..end));
                (start, cuts) = (end, cuts & (cuts - 1));
            }
        }
        pieces.push(Word::new(start..word.end));
    }
}

/// The id that each byte without a token becomes, or `None` if such a byte is dropped.
fn stand_in(spec: &Spec, vocab: &Vocab) -> Result<Option<u32>> {
    let unk_token = spec.option("unk_token");
    let unk = unk_token.as_str().and_then(|token| vocab.ids.get(token));
    let is_plain = unk_token.is_null() || unk.is_some() && !spec.sets("fuse_unk");
    require(
        is_plain && !spec.sets("byte_fallback"),
        "it has unusual stand-ins for bytes that its vocabulary lacks",
    )?;
    Ok(unk.copied())
}

fn token_lengths(vocab: &Vocab) -> Result<Vec<u32>> {
    let highest = vocab.ids.values().copied().max().unwrap_or(0);
    require(highest < NO_MERGE, "its ids are too large")?;
    let mut lengths = vec![0; highest as usize + 1];
    for (token, &id) in &vocab.ids {
        let is_distinct = lengths[id as usize] == 0 && !token.is_empty();
        require(is_distinct, "it has an empty token or a shared id")?;
        lengths[id as usize] = token.chars().count() as u32;
    }
    Ok(lengths)
}

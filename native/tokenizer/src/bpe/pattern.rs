//! The split patterns that we know, each matched by hand one word at a time.

use std::ops::Range;

use serde_json::Value;

use super::scan;
use crate::cache::Word;
use crate::chars::{self, DIGIT, LETTER, NUMBER, SPACE};
use crate::error::{Error, Result};
use crate::spec::kind;

const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, Debug)]
pub enum Pattern {
    /// `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`, perhaps
    /// after each digit has been cut out on its own.
    Gpt2 { lone_digits: bool },
    /// [`LLAMA3`] or [`QWEN2`], which differ in how long a number may be.
    Llama3 { max_digits: usize },
}

impl Pattern {
    /// The pattern of these pre-tokenizers, and whether they put a space before a text.
    pub fn recognize(steps: &[&Value]) -> Result<(Self, bool)> {
        let unknown = || Error::unsupported("it is not byte-level with a known split pattern");
        let (last, earlier) = steps.split_last().ok_or_else(unknown)?;
        let prefix_space = last["add_prefix_space"] == true;
        let uses_gpt2 = last["use_regex"] != false;
        let pattern = match earlier {
            _ if kind(last) != "ByteLevel" => None,
            [] if uses_gpt2 => Some(Self::Gpt2 { lone_digits: false }),
            _ if prefix_space => None,
            [step] if uses_gpt2 && kind(step) == "Digits" && step["individual_digits"] == true => {
                Some(Self::Gpt2 { lone_digits: true })
            }
            [step] if !uses_gpt2 && isolates(step, LLAMA3) => Some(Self::Llama3 { max_digits: 3 }),
            [step] if !uses_gpt2 && isolates(step, QWEN2) => Some(Self::Llama3 { max_digits: 1 }),
            _ => None,
        };
        Ok((pattern.ok_or_else(unknown)?, prefix_space))
    }

    /// Queues one or more words from the start of `text[span]`. Returns where the next begins.
    #[inline(always)]
    pub fn split_some(self, text: &str, span: &Range<usize>, words: &mut Vec<Word>) -> usize {
        let mut start = span.start;
        let mut ends = match self {
            Self::Gpt2 { lone_digits } => scan::word_ends(text, span, lone_digits),
            Self::Llama3 { .. } => 0,
        };
        if ends == 0 {
            let end = start + self.word_len(&text[span.clone()]);
            words.push(Word::new(start..end));
            return end;
        }
        // Rounds of a fixed size, with the excess dropped, keep the branches predictable.
        let (count, last) = (ends.count_ones() as usize, ends.ilog2() as usize);
        let total = words.len() + count;
        while ends != 0 {
            words.extend((0..16).map(|_| {
                let end = span.start + ends.trailing_zeros() as usize;
                ends &= ends.wrapping_sub(1);
                Word::new(std::mem::replace(&mut start, end)..end)
            }));
        }
        words.truncate(total);
        span.start + last
    }

    /// The length in bytes of the first word of a non-empty text.
    pub fn word_len(self, text: &str) -> usize {
        match self {
            Self::Gpt2 { lone_digits } => gpt2_word_len(text, lone_digits),
            Self::Llama3 { max_digits } => llama3_word_len(text, max_digits),
        }
    }
}

fn isolates(step: &Value, regex: &str) -> bool {
    kind(step) == "Split"
        && step["pattern"]["Regex"] == regex
        && step["behavior"] == "Isolated"
        && step["invert"] == false
}

/// `LETTER`, `NUMBER`, `SPACE`, or 0 for anything else; a digit that stands alone is `DIGIT`.
#[inline]
pub fn class_of(c: char, lone_digits: bool) -> u8 {
    match chars::flags(c) {
        flags if lone_digits && flags & DIGIT != 0 => DIGIT,
        flags => flags & (LETTER | NUMBER | SPACE),
    }
}

/// The length of the contraction that `text` begins with, if any.
#[inline]
pub fn contraction_len(text: &[u8]) -> Option<usize> {
    match text {
        [b'\'', b's' | b't' | b'm' | b'd', ..] => Some(2),
        [b'\'', b'r' | b'v', b'e', ..] | [b'\'', b'l', b'l', ..] => Some(3),
        _ => None,
    }
}

fn gpt2_word_len(text: &str, lone_digits: bool) -> usize {
    if let Some(len) = contraction_len(text.as_bytes()) {
        return len;
    }
    let class_at = |at: usize| text[at..].chars().next().map(|c| class_of(c, lone_digits));
    let lead = usize::from(text.starts_with(' '));
    match class_at(lead) {
        Some(DIGIT) if lead == 0 => text.ceil_char_boundary(1),
        Some(class @ (LETTER | NUMBER | 0)) => run_end(text, lead, class, lone_digits),
        _ => match run_end(text, 0, SPACE, lone_digits) {
            end if class_at(end) == Some(DIGIT) => end,
            end => spaces_len(text, end),
        },
    }
}

fn llama3_word_len(text: &str, max_digits: usize) -> usize {
    if let Some(len) = caseless_contraction_len(text) {
        return len;
    }
    let mut classes = text.chars().map(|c| class_of(c, false));
    let (first, second) = (classes.next(), classes.next());
    let letters_from = |start| run_end(text, start, LETTER, false);
    let is_break = |c| c == '\r' || c == '\n';
    match (first, second) {
        (Some(LETTER), _) => letters_from(0),
        (Some(NUMBER), _) => (text.chars().take(max_digits))
            .take_while(|&c| class_of(c, false) == NUMBER)
            .map(char::len_utf8)
            .sum(),
        (_, Some(LETTER)) if !text.starts_with(is_break) => {
            letters_from(text.ceil_char_boundary(1))
        }
        _ if first == Some(0) || second == Some(0) && text.starts_with(' ') => {
            let end = run_end(text, usize::from(text.starts_with(' ')), 0, false);
            text.len() - text[end..].trim_start_matches(is_break).len()
        }
        _ => {
            let end = run_end(text, 0, SPACE, false);
            let last_break = text[..end].rfind(is_break);
            last_break.map_or_else(|| spaces_len(text, end), |at| at + 1)
        }
    }
}

fn caseless_contraction_len(text: &str) -> Option<usize> {
    let rest = text.strip_prefix('\'')?;
    // The long s is the one other character that folds to a letter of theirs.
    if rest.starts_with('ſ') {
        return Some("'ſ".len());
    }
    let lower = |at: usize| rest.as_bytes().get(at).map_or(0, u8::to_ascii_lowercase);
    contraction_len(&[b'\'', lower(0), lower(1)])
}

/// Where the run of characters of one class that begins at `start` ends.
#[inline]
fn run_end(text: &str, start: usize, class: u8, lone_digits: bool) -> usize {
    let other = text[start..].find(|c| class_of(c, lone_digits) != class);
    other.map_or(text.len(), |len| start + len)
}

/// `\s+(?!\S)|\s+` for whitespace that runs up to `end`: its last character joins what follows.
fn spaces_len(text: &str, end: usize) -> usize {
    match text.floor_char_boundary(end - 1) {
        last if last > 0 && end < text.len() => last,
        _ => end,
    }
}

//! A shallow reading of tokenizer.json, which leaves the large tables unparsed until needed.

use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::error::{Error, Result};

#[derive(Deserialize)]
pub struct Spec<'a> {
    #[serde(default)]
    pub added_tokens: Vec<tokenizers::AddedToken>,
    #[serde(default)]
    pub normalizer: Value,
    #[serde(default)]
    pub pre_tokenizer: Value,
    #[serde(default)]
    pub post_processor: Value,
    #[serde(borrow)]
    pub model: BTreeMap<String, &'a RawValue>,
}

/// The model's own tokens, without the added ones.
pub struct Vocab {
    pub ids: HashMap<Box<str>, u32>,
    /// Counts the repeats that a Unigram list may hold.
    pub size: usize,
}

impl<'a> Spec<'a> {
    pub fn parse(json: &'a str) -> Result<Self> {
        serde_json::from_str(json).map_err(Error::invalid)
    }

    /// A small field of the model; null when absent.
    pub fn option(&self, name: &str) -> Value {
        self.table(name).unwrap_or_default()
    }

    /// Whether a field of the model is there, and not empty, zero or false.
    pub fn sets(&self, name: &str) -> bool {
        let value = self.option(name);
        !(value.is_null() || value == "" || value == 0.0 || value == false)
    }

    pub fn table<T: Deserialize<'a>>(&self, name: &str) -> Result<T> {
        let field = self.model.get(name);
        let field = field.ok_or_else(|| Error::Invalid(format!("the model has no `{name}`")))?;
        serde_json::from_str(field.get()).map_err(|e| Error::Invalid(format!("`{name}`: {e}")))
    }

    /// Old files name no model type, so the fields tell.
    pub fn is_bpe(&self) -> bool {
        let kind = self.option("type");
        kind == "BPE" || kind.is_null() && self.model.contains_key("merges")
    }

    pub fn is_unigram(&self) -> bool {
        (self.model.get("vocab")).is_some_and(|vocab| vocab.get().starts_with('['))
    }

    pub fn vocab(&self) -> Result<Vocab> {
        if self.is_unigram() {
            let pieces: Vec<(Box<str>, f64)> = self.table("vocab")?;
            let size = pieces.len();
            let ids = pieces.into_iter().map(|piece| piece.0).zip(0..).collect();
            return Ok(Vocab { ids, size });
        }
        let ids: HashMap<_, _> = self.table("vocab")?;
        let size = ids.len();
        Ok(Vocab { ids, size })
    }

    pub fn normalizers(&self) -> Vec<&Value> {
        steps(&self.normalizer, "normalizers")
    }

    pub fn pre_tokenizers(&self) -> Vec<&Value> {
        steps(&self.pre_tokenizer, "pretokenizers")
    }
}

/// The `type` of a step.
pub fn kind(step: &Value) -> &str {
    step["type"].as_str().unwrap_or_default()
}

/// The steps of a component, with sequences flattened.
fn steps<'a>(component: &'a Value, children: &str) -> Vec<&'a Value> {
    match component[children].as_array() {
        Some(nested) => nested.iter().flat_map(|n| steps(n, children)).collect(),
        None if component.is_null() => vec![],
        None => vec![component],
    }
}

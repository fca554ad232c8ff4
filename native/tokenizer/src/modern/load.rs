//! Builds a 1.0 pipeline, unless the tokenizer is one that it would get wrong.

use std::collections::BTreeMap;

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use tk_encode::pipeline::PipelineTokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::error::{Error, Result, require};
use crate::reference::guarded;
use crate::spec::{Spec, kind};

/// The normalizer, the pre-tokenizer and, unless `byte_level`, the model.
pub fn pipeline(spec: &Spec, byte_level: bool) -> Result<PipelineTokenizer> {
    check_agreement(spec)?;
    guarded(|| tk_serialize::from_json(&canonical_json(spec, byte_level)?))
        .map_err(|cause| Error::Unsupported(format!("the 1.0 engine refuses it: {cause}")))
}

/// Declines the settings under which the 1.0 engine is known to differ from 0.23.
fn check_agreement(spec: &Spec) -> Result<()> {
    for step in spec.normalizers().into_iter().chain(spec.pre_tokenizers()) {
        if let Some(regex) = step["pattern"]["Regex"].as_str() {
            let known = match kind(step) {
                "Split" => tk_encode::utils::recognize(regex).is_some(),
                _ => regex == " {2,}",
            };
            require(known, "the 1.0 engine has another regex dialect")?;
        }
        require(
            step["prepend_scheme"] != "first" || spec.normalizers().is_empty(),
            "the 1.0 engine loses track of where a normalized text begins",
        )?;
    }
    require(
        !spec.sets("end_of_word_suffix"),
        "the 1.0 engine gets word suffixes wrong",
    )?;
    require(!spec.sets("dropout"), "it has BPE dropout")
}

fn canonical_json(spec: &Spec, byte_level: bool) -> tokenizers::Result<String> {
    let mut config = json!({"normalizer": spec.normalizer, "pre_tokenizer": spec.pre_tokenizer});
    if byte_level {
        let bytes: BTreeMap<_, u32> = ByteLevel::alphabet().into_iter().zip(0..).collect();
        config["model"] = json!({"type": "BPE", "vocab": bytes, "merges": []});
    } else {
        for name in spec.model.keys() {
            config["model"][name] = match name == "vocab" && spec.is_unigram() {
                true => json!([]),
                false => spec.table(name)?,
            };
        }
    }
    tk_convert::canonicalize_value(&mut config)?;
    let mut fields = raw_fields(&config)?;
    if spec.is_unigram() {
        // The scores are passed on as written, since a round trip can move their last bit.
        let mut model = raw_fields(&config["model"])?;
        model.insert("vocab", spec.model["vocab"].to_owned());
        fields.insert("model", to_raw_value(&model)?);
    }
    Ok(serde_json::to_string(&fields)?)
}

fn raw_fields(object: &Value) -> serde_json::Result<BTreeMap<&str, Box<RawValue>>> {
    (object.as_object().into_iter().flatten())
        .map(|(name, value)| Ok((name.as_str(), to_raw_value(value)?)))
        .collect()
}
